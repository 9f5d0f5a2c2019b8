"""The catalogue against what the installed libraries really say."""

import argparse
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from loadmaster.diagnose.commands import launchers
from loadmaster.diagnose.explaining import explain
from loadmaster.harness.failures import _as_printed, as_finding


def explained(action):
    with pytest.raises(Exception) as caught:
        action()
    return explain(_as_printed(caught.value)).findings[0], caught.value


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        finding, _ = explained(lambda: dist.TCPStore("127.0.0.1", port, 1, True, timedelta(seconds=2)))
    assert finding.code == "port-in-use" and str(port) in finding.message


def test_reentrant_recomputation_under_ddp(monkeypatch):
    class Twice(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(super().forward, x, use_reentrant=True)
            return x.sum()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Twice(2, 2), find_unused_parameters=True)
        finding, error = explained(lambda: model(torch.ones(2, requires_grad=True)).backward())
    finally:
        dist.destroy_process_group()
    assert finding.code == as_finding(error, 2).code == "marked-ready-twice"


def test_errors_of_virtual_gpus(virtual_gpus):
    virtual_gpus("2xT4", compute=False)
    residual, hidden_states = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    assert "cuts inside a layer" in explained(lambda: residual + hidden_states)[0].message
    assert explained(lambda: torch.empty(2**33, device="cuda:1"))[0].code == "out-of-memory"
    assert explained(lambda: torch.cuda.set_device(len("ab")))[0].code == "too-many-processes"


def test_an_adapter_saved_from_shards():
    import peft

    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    shards = {name: torch.empty(0) for name in peft.get_peft_model_state_dict(model)}
    assert explained(lambda: peft.set_peft_model_state_dict(model, shards))[0].code == "empty-adapter"


def test_the_launchers_switches_are_known():
    """Taken for a flag with a value, a switch would swallow the word after it."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    for parser, known in (
        (launch_command_parser(), launchers._ACCELERATE_SWITCHES),
        (get_args_parser(), launchers._TORCHRUN_SWITCHES),
    ):
        switches = [each for each in parser._actions if each.nargs == 0 and not isinstance(each, argparse._HelpAction)]
        names = {max(each.option_strings, key=len).lstrip("-").replace("-", "_") for each in switches}
        assert names - {"help"} <= known
