"""A described machine presented as `torch.cuda`. Every tensor is a CPU tensor whose storage knows its GPU."""
