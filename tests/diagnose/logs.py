"""Logs with a fault, and near misses."""

TOKEN = "hf_" + "aB3d" * 9


def trace(error, *frames, rank=None):
    """Each frame is `file function source`, in a library."""
    lines = ["Traceback (most recent call last):", '  File "/work/train.py", line 40, in <module>', "    main()"]
    for frame in frames:
        file, function, source = frame.split(" ", 2)
        lines += [f'  File "/env/site-packages/{file}", line 9, in {function}', f"    {source}", "    ^^^^^^"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def full(*frames, gpu=0, others="", own="23.50 GiB", idle="90.00 MiB", rank=None):
    return trace(
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB. GPU {gpu} has a total capacity of "
        f"23.69 GiB of which 120.00 MiB is free. {others}Including non-PyTorch memory, this process has {own} memory "
        f"in use. Of the allocated memory 2.10 GiB is allocated by PyTorch, and {idle} is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF to avoid "
        "fragmentation.",
        *frames,
        rank=rank,
    )


def apart(*frames, devices="cuda:0 and cuda:1"):
    message = f"RuntimeError: Expected all tensors to be on the same device, but found at least two devices, {devices}!"
    return trace(message, "torch/nn/modules/module.py _call_impl return forward_call(*args)", *frames)


def smi(cards, processes=(), old=False):
    """Cards are (MiB, percent), and processes (card, pid, MiB) or (card, pid, MiB, name)."""
    lines = ["| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: 12.4 |", "|======+======+======|"]
    for index, (used, percent) in enumerate(cards):
        name = "Tesla V100-SXM2...  On  " if old else "NVIDIA RTX A6000               Off"
        lines += [
            f"|   {index}  {name} | 00000000:{index}1:00.0 Off |                  Off |",
            f"| 30%   55C    P2   102W / 300W |  {used}MiB / {'' if old else ' '}49140MiB |     {percent}%      "
            "Default |",
            "+-------------------------------+----------------------+----------------------+",
        ]
    lines.append("| Processes:                                                       GPU Memory |")
    for index, pid, used, *name in processes:
        lines.append(
            f"|    {index}   {'' if old else 'N/A  N/A'}   {pid}      C   {''.join(name) or 'python'}     {used}MiB |"
        )
    return "\n".join(lines) + "\n"


WRAPPER = (
    "W0102 10:00:01.1 77 torch/distributed/elastic/multiprocessing/api.py:897] Sending process 80 closing signal "
    "SIGTERM\n"
    + trace(
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n====\ntrain.py FAILED\n  exitcode  : 1"
    )
)
TIMEOUT = (
    "[rank1]:[E102 10:30:00.1 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600041 milliseconds\n"
)
LOST = trace("RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4312", rank=0)
KILLED = (
    "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 2 (pid: 81) of "
    "binary: python\n"
)
ORDINAL = "RuntimeError: CUDA error: invalid device ordinal"
DDP = "torch/nn/parallel/distributed.py forward output = self._run_ddp_forward()"
FORWARD = "transformers/models/llama/modeling_llama.py forward "
RESIDUAL = "transformers/models/m2m_100/modeling_m2m_100.py forward hidden_states = residual + hidden_states"
SHAPE = (
    "RuntimeError: Error(s) in loading state_dict for PeftModel:\n\tsize mismatch for "
    "base_model.q.lora_A.default.weight: "
    "copying a param with shape torch.Size([%s]) from checkpoint, the shape in current model is torch.Size([16, 4096])."
)
NOTEBOOK = """\
RuntimeError                              Traceback (most recent call last)
Cell In[7], line 1
----> 1 trainer.train()

File ~/env/site-packages/transformers/models/nllb/modeling_nllb.py:412, in Layer.forward(self, hidden_states, labels)
    410 if broken: raise ValueError("DeepSpeed Zero-3 is not compatible with passing a `device_map`.")
--> 412 hidden_states = residual + hidden_states
    414 labels = None

RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:1 and cuda:0!
"""
BOXED = """\
╭───────── Traceback (most recent call last) ─────────╮
│ /env/site-packages/transformers/models/t5/modeling_t5.py:1745 in forward │
│   1744 │   │   residual = None │
│ ❱ 1745 │   │   loss = loss_fct(lm_logits.view(-1, size), labels.view(-1)) │
╰─────────────────────────────────────────────────────╯
RuntimeError: Expected all tensors to be on the same device, but found at least
two devices, cuda:3 and cuda:0!
"""

# For each code: logs with words that the finding must hold, and logs that come close.
LOGS = {
    "too-many-processes": (
        [
            (trace(ORDINAL, rank=5) + trace(ORDINAL, rank=4) + LOST + WRAPPER, "Ranks 4, 5"),
            (trace("torch.AcceleratorError: CUDA error: invalid device ordinal"), "more processes than GPUs"),
            (
                trace(
                    "DistBackendError: NCCL error\nDuplicate GPU detected : rank 4 and rank 0 both on CUDA device 7000"
                ),
                "4 and 0",
            ),
        ],
        ["rank 4 uses device ordinal 4\n"],
    ),
    "unknown-device": (
        [
            (trace("ValueError: invalid literal for int() with base 10: 'MIG-12ab-34cd'"), "MIG-12ab"),
            (trace("RuntimeError: No CUDA GPUs are available"), "No GPU is visible"),
            (trace(ORDINAL, "mine.py load model.to('cuda:3')"), "names a GPU"),
        ],
        [
            trace("ValueError: invalid literal for int() with base 10: 'ten'"),
            "E cuda_driver.cc:266] failed call to cuInit: no CUDA-capable device is detected\n",
        ],
    ),
    "outside-allocation": (
        [
            (trace("ValueError: No slot '4' specified on host 'localhost'"), "GPU 4"),
            (
                "Detected CUDA_VISIBLE_DEVICES=4,5 but ignoring it because\n[INFO] Setting CUDA_VISIBLE_DEVICES=0,1\n",
                "took GPUs 0,1",
            ),
        ],
        [
            "Detected VISIBLE_DEVICES=4,5: setting --include=localhost:4,5\n",
            "Detected VISIBLE_DEVICES=0,1 but ignoring it because\n[INFO] Setting CUDA_VISIBLE_DEVICES=0,1\n",
        ],
    ),
    "busy-device": (
        [
            (full(others="Process 4242 has 20.90 GiB memory in use. ", own="2.60 GiB"), "process 4242 has 20.90 GiB"),
            (
                trace(
                    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 1; 15.78 GiB total capacity; "
                    "1.20 GiB already allocated; 9.00 MiB free; 1.25 GiB reserved in total by PyTorch)"
                ),
                "15.78 GiB",
            ),
            (trace("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "exclusive"),
            (smi([(45000, 0), (0, 0)], [(0, 900, 44990, "VLLM::EngineCore")]), "process 900"),
        ],
        [full(others="Process 4242 has 400.00 MiB memory in use. ", own="23.10 GiB")],
    ),
    "port-in-use": (
        [
            (
                trace(
                    "RuntimeError: The server socket has failed to bind to [::]:29500 (errno: 98 - Address already "
                    "in use)."
                ),
                "29500",
            ),
            (
                trace(
                    "DistNetworkError: failed to listen. port: 29511, code: -98, name: EADDRINUSE, message: address "
                    "already in use"
                ),
                "29511",
            ),
            (trace("ConnectionError: Tried to launch distributed communication on port `29500`, but another"), "29500"),
            (
                "[W socket.cpp:1] cannot bind to [pc]:29533 (system error: 10048 - taken).\n"
                + trace("RuntimeError: The server socket has failed to listen on any local network address."),
                "29533",
            ),
        ],
        [
            trace("OSError: [Errno 98] Address already in use", "uvicorn/server.py startup bind()"),
            trace("DistNetworkError: failed to listen on any local network address. port: 80, code: -13, name: EACCES"),
        ],
    ),
    "bf16-unsupported": (
        [
            (trace("ValueError: Your setup doesn't support bf16/gpu. You need torch>=1.10"), "8.0"),
            ("ptxas error   : Feature '.bf16' requires .target sm_80 or higher\n", "8.0"),
            (trace("RuntimeError: BFloat16 gemm in CUDA requires Ampere or later GPU"), "8.0"),
        ],
        ["Using auto half precision backend, bf16=True\n"],
    ),
    "p2p-unsupported": (
        [
            (
                trace(
                    "NotImplementedError: Using RTX 3090 or 4000 series doesn't support faster communication "
                    "broadband via P2P"
                ),
                "RTX 40",
            ),
            (
                TIMEOUT
                + "n1:5:9 [0] NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'\n",
                "directly",
            ),
        ],
        [
            "n1:5:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC\nNCCL INFO NCCL_P2P_DISABLE set by "
            "environment to 1\n"
        ],
    ),
    "map-under-launcher": (
        [
            (
                trace(
                    "ValueError: You can't train a model that has been loaded with `device_map='auto'` in any "
                    "distributed mode."
                ),
                "split",
            ),
            (
                trace(
                    "ValueError: You can't train a model that has been loaded in 8-bit precision on a different device"
                ),
                "another GPU",
            ),
            (apart(DDP, "accelerate/hooks.py new_forward output = module._old_forward()", RESIDUAL), "DDP needs"),
        ],
        ["loading with device_map='auto'\n", apart(DDP, RESIDUAL)],
    ),
    "map-under-sharding": (
        [
            (
                trace(
                    "ValueError: DeepSpeed Zero-3 is not compatible with `low_cpu_mem_usage=True` or with passing a "
                    "`device_map`."
                ),
                "ZeRO-3",
            )
        ],
        ["Detected DeepSpeed ZeRO-3: activating zero.init() for this model\n", NOTEBOOK],
    ),
    "quantized-sharding": (
        [
            (trace("ValueError: Cannot flatten integer dtype tensors"), "integer"),
            (
                trace("ValueError: Must flatten tensors with uniform dtype but got torch.float16 and torch.int8"),
                "torch.int8",
            ),
        ],
        [trace("ValueError: Must flatten tensors with uniform dtype but got torch.float16 and torch.float32")],
    ),
    "accidental-data-parallel": (
        [
            (
                trace("RuntimeError: Caught RuntimeError in replica 1 on device 1.\nOriginal " + apart(RESIDUAL)),
                "DataParallel",
            ),
            (full("torch/nn/parallel/data_parallel.py forward return self.gather(outputs)"), "gathers"),
        ],
        [full("torch/nn/parallel/distributed.py forward output = self._run_ddp_forward()")],
    ),
    "device-mismatch": (
        [
            (apart(RESIDUAL), "cuts inside a layer"),
            (NOTEBOOK, "cuts inside a layer"),
            (apart(RESIDUAL).replace("\n", " "), "cuts inside a layer"),
            (apart(RESIDUAL).replace(", in ", ",\nin "), "cuts inside a layer"),
            (BOXED, "labels"),
            (apart("mine.py f model(x, labels=labels)", FORWARD + "y = a + b"), "does not show which"),
            (
                apart(RESIDUAL).replace("RuntimeError", "Traceback (most recent call last):\nRuntimeError"),
                "cuts inside",
            ),
            (apart("trl/trainer/sft_trainer.py loss loss = loss / num_items_in_batch"), "token count"),
            (
                apart(
                    FORWARD + "logits = self.lm_head(x)", "torch/nn/modules/linear.py forward return F.linear(input)"
                ),
                "Tied weights",
            ),
            (apart(FORWARD + "freqs = inv_freq_expanded @ position_ids"), "buffer"),
            (apart(FORWARD + "inputs_embeds = inputs_embeds.masked_scatter(mask, image_features)"), "image features"),
            (apart("transformers/cache_utils.py update self.keys = torch.cat([self.keys, new])"), "cache"),
            (apart(FORWARD + "x = self.embed_tokens(ids)", devices="cpu and cuda:0"), "host"),
            (apart(RESIDUAL).replace("the same device", "the same\ndevice"), "cuts inside a layer"),
            (
                trace("RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should"),
                "host",
            ),
        ],
        [
            trace("RuntimeError: The size of tensor a (5) must match the size of tensor b (6)", RESIDUAL),
            trace("RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor) should"),
        ],
    ),
    "crowded-first-gpu": (
        [
            (full("peft/peft_model.py load_adapter weights = load_peft_weights(name)", rank=3), "Rank 3"),
            (
                full(
                    others="".join(f"Process {pid} has 4.20 GiB memory in use. " for pid in (71, 72, 73)), own="11 GiB"
                ),
                "process 72",
            ),
            (smi([(30000, 90), (20000, 90)], [(0, 71, 20000), (0, 72, 9990), (1, 72, 20000)]), "72 (9,990 MiB)"),
            (full("torch/serialization.py load x()") + WRAPPER + "Root Cause:\n  rank : 4 (local_rank: 4)\n", "Rank 4"),
            (
                trace(
                    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 MiB (GPU 0; "
                    "15.78 GiB total capacity; 0 bytes already allocated; 1.00 MiB free; "
                    "0 bytes reserved in total by PyTorch)",
                    "peft/peft_model.py load_adapter x()",
                ),
                "while loading",
            ),
            (smi([], [(0, 71, 20000), (0, 72, 900), (1, 72, 20000), (1, 71, 0)]), "72 (900 MiB)"),
        ],
        [
            full("peft/peft_model.py load_adapter weights = load_peft_weights(name)", rank=3, gpu=3),
            full("torch/serialization.py load x()", rank=2) + "  rank : 2 (local_rank: 0)\n",
        ],
    ),
    "uneven-memory": (
        [
            (smi([(13224, 40), (32908, 73)], [(0, 71, 13210), (1, 71, 32894)]), "32,908"),
            (smi([(30000, 99), (3, 0)], [(0, 71, 29990)], old=True), "unused"),
            (smi([(30000, 99), (29000, 0)]), "take turns"),
            (" ".join(smi([(13224, 40), (32908, 73)]).split()), "32,908"),
            (
                "\n".join(row for row in smi([(9000, 40), (32908, 73)]).split("\n") if "MiB" in row),
                "GPU 1 holds 32,908",
            ),
            (
                "index, memory.used [MiB], memory.total [MiB]\n0, 9000 MiB, 49140 MiB\n1, 40000 MiB, 49140 MiB\n",
                "40,000",
            ),
        ],
        [
            smi([(30000, 99), (29000, 97), (4, 0)], [(0, 71, 29990), (1, 72, 28990)]),
            smi([(30000, 99)]),
            smi([(4, 0)] * 2),
        ],
    ),
    "out-of-memory": (
        [
            (full(FORWARD + "x = self.mlp(x)") + TIMEOUT + KILLED, "forward pass, on activations: 1.96 GiB"),
            (full("transformers/modeling_utils.py from_pretrained cls._load()"), "at load"),
            (
                full(
                    FORWARD + "loss = self.loss_function(x)",
                    "transformers/loss/loss_utils.py ForCausalLMLoss x = x.float()",
                ),
                "logits",
            ),
            (full("torch/optim/adam.py _init_group state['exp_avg'] = zeros"), "optimizer"),
            (full("transformers/trainer_pt_utils.py nested_concat return cat(a, b)"), "gathered logits"),
            (full("transformers/trainer.py _save_checkpoint self.save_model()"), "at save"),
            (full("transformers/trainer.py _load_optimizer_and_scheduler torch.load(path)"), "resume"),
            (full(FORWARD + "x = self.mlp(x)", idle="7.80 GiB"), "fragmentation: 7.80 GiB"),
            (trace("torch.OutOfMemoryError: Allocation on device"), "ran out"),
        ],
        [
            "Lower the batch size if you run out of memory.\n",
            "Tip: if you see CUDA out of memory, lower the batch size.\n",
        ],
    ),
    "host-out-of-memory": (
        [
            ("Loading checkpoint shards:  40%|####  | 6/15\r" + KILLED + LOST + WRAPPER, "Rank 2"),
            ("[ERROR] [launch.py:321:sigkill_handler] ['python'] exits with return code = -9\n", "signal 9"),
            ("slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\n" + TIMEOUT, "Slurm"),
            ("run.sh: line 4:  812 Killed      python train.py\n", "RAM"),
        ],
        [KILLED.replace("-9", "-15"), "slurmstepd: error: *** JOB 5 CANCELLED DUE TO TIME LIMIT ***\n" + KILLED],
    ),
    "marked-ready-twice": (
        [
            (
                trace(
                    "RuntimeError: Expected to mark a variable ready only once.\nParameter at index 63 with name "
                    "a.lora_B has been marked as ready twice."
                ),
                "a.lora_B",
            ),
            (trace("AssertionError: The parameter 12 has already been reduced. Gradient computed twice"), "12"),
        ],
        [trace("RuntimeError: Expected to have finished reduction in the prior iteration")],
    ),
    "empty-adapter": (
        [
            (trace(SHAPE % "0"), "shape [0]"),
            (
                "UserWarning: Found missing adapter keys while loading the checkpoint: "
                "['base_model.model._orig_mod.q.lora_A']\n",
                "_orig_mod.",
            ),
            (
                trace(
                    "SafetensorError: Error while deserializing header: InvalidHeaderDeserialization",
                    "peft/a.py load x()",
                ),
                "no tensors",
            ),
        ],
        [trace(SHAPE % "8, 4096")],
    ),
    "resume-world-size": (
        [
            (
                trace(
                    "ZeRORuntimeException: The checkpoint being loaded used a DP world size of 8 but the current "
                    "world size is 4."
                ),
                "8 GPUs",
            ),
            (
                trace(
                    "FileNotFoundError: [Errno 2] No such file or directory: "
                    "'c/bf16_zero_pp_rank_4_mp_rank_00_optim_states.pt'"
                ),
                "rank_4",
            ),
            (
                trace(
                    "AssertionError",
                    "deepspeed/runtime/state_dict_factory.py check_ckpt_list assert len(self.ckpt_list) > 0",
                ),
                "more ranks",
            ),
        ],
        [trace("FileNotFoundError: [Errno 2] No such file or directory: 'c/trainer_state.json'")],
    ),
    "collective-timeout": (
        [(TIMEOUT + LOST + KILLED + WRAPPER, "Rank 1 waited 600 s in ALLREDUCE number 812")],
        [trace("KeyError: 'text'", rank=0) + TIMEOUT + WRAPPER, trace("ReadTimeout: Read timed out.")],
    ),
    "fork-after-cuda": (
        [
            (
                trace("RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing"),
                "forked",
            ),
            (trace("ValueError: To launch a multi-GPU training from your notebook, the `Accelerator` should"), "cell"),
        ],
        ["huggingface/tokenizers: The current process just got forked, after parallelism has already been used.\n"],
    ),
}
