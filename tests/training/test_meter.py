import threading

import torch

from loadmaster.training.meter import PeakMeter


def test_the_cpu_peak_counts_tensor_bytes_across_tallies():
    model = torch.nn.Linear(100, 100, bias=False)
    meter = PeakMeter(model.weight.nbytes, torch.device("cpu"))
    kept = torch.empty(1000)
    torch.empty(5000)
    meter.tally()
    more = torch.empty(7000)
    del kept, more
    meter.tally()
    torch.empty(2000)
    assert meter.finish() == 4 * (100 * 100 + 1000 + 7000)


def test_what_another_thread_frees_during_a_save_is_not_counted_for_ever():
    meter = PeakMeter(0, torch.device("cpu"))
    for _ in range(3):
        with meter.transient():
            sent = [torch.empty(1000)]
            freeing = threading.Thread(target=sent.clear)
            freeing.start()
            freeing.join()
    assert meter.finish() == 4000
