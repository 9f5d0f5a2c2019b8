"""What a person sees of plans and findings, on the terminal and as pages."""
