import json
import shlex
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadmaster
from loadmaster import InputError, check
from loadmaster.diagnose.commands.shell import read_shell
from tests.diagnose.launches import A100, AUTO, FILES, HEAD, LAUNCHES, T4, TWO, sbatch
from tests.support import nvml


@pytest.fixture(autouse=True)
def _files(_bare_surroundings, monkeypatch, request):
    for name, text in (FILES | {"train.py": HEAD}).items():
        Path(name).write_text(text)
    if "port" not in request.node.originalname:  # Something on this machine may hold 29500.
        monkeypatch.setattr("loadmaster.diagnose.target.port_holder", lambda _: None)


def codes(command, devices=None):
    return [finding.code for finding in check(command, devices=devices).findings]


def cases(kind):
    return [
        pytest.param(code, *case, id=f"{code}-{number}")
        for code, kinds in LAUNCHES.items()
        for number, case in enumerate(kinds[kind])
    ]


@pytest.mark.parametrize(("code", "command", "script", "devices"), cases(0))
def test_a_fault_is_found_and_its_correction_is_clean(code, command, script, devices):
    Path("train.py").write_text(HEAD + script)
    found = check(command, devices=devices)
    assert [finding.code for finding in found.findings] == [code]
    for corrected in found.corrected if "#SBATCH" not in command else ():
        assert codes(corrected, devices) == []


@pytest.mark.parametrize(("code", "command", "script", "devices"), cases(1))
def test_a_near_miss_is_silent(code, command, script, devices):
    Path("train.py").write_text(HEAD + script)
    assert check(command, devices=devices).findings == []


def test_the_command_of_the_second_founding_case():
    command = "CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --num_processes=8 gone.py --gradient_accumulation_steps 2"
    found = check(command, devices=A100)
    error, gap = found.findings
    assert "8 processes" in error.message and "only 4 GPUs" in error.message and "--num_processes=4" in error.fix
    assert (gap.code, gap.severity) == ("not-checked", "warning") and "gone.py was not found" in gap.message
    assert found.corrected == [command.replace("=8", "=4").replace("steps 2", "steps 4")] and not found.ok


@pytest.mark.parametrize(
    "command",
    [
        "accelerate launch train.py --arg1 --arg2",
        "accelerate launch --multi_gpu --mixed_precision=fp16 --num_processes=2 train.py",
        "python -m accelerate.commands.launch --num_processes=2 train.py",
        'CUDA_VISIBLE_DEVICES="0" accelerate launch train.py',
        "accelerate launch --config_file examples/accelerate_configs/deepspeed_zero2.yaml --num_processes 8 sft.py",
        "trl sft --model_name_or_path Qwen/Qwen2.5-0.5B --accelerate_config zero3 --output_dir out",
        "torchrun --standalone --nnodes=1 --nproc-per-node=$NUM_TRAINERS train.py",
        "torchrun --nnodes=1:4 --nproc-per-node=8 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=$HOST train.py",
        "deepspeed --hostfile=myhostfile <client_entry.py> <client args> --deepspeed --deepspeed_config ds.json",
    ],
)
def test_commands_in_the_forms_that_the_launchers_document_have_no_error(command):
    assert check(command, devices=A100).ok


@pytest.mark.parametrize(
    "script",
    [
        'N=4; export A="x  y"; python t.py --n=$N "$A" $A ${B:-7} ${N:+on} $((N * 2 + 1)) a\\ b \'$N\' "\\$N $N"',
        'G=0,1,2; L=(${G//,/ }); L+=("a b"); python t.py ${#L[@]} "${L[@]}" ${L[1]} ${G%,*} ${G##*,} $(( ${#L[@]} - '
        "1 ))",
        "G=0,1,2; python t.py $(echo $G | tr ',' '\\n' | wc -l) $(expr 2 \\* 3) `dirname a/b.sh`",
        'run() { local n=$1; python t.py $n "$2"; }\nfor n in 1 {2..3}; do run $n "x y"; done',
        'if [ -z "$Q" ]; then Q=1; else Q=2; fi\n[ $Q -gt 1 ] && Q=5\n[[ $Q == 1 ]] && R=6\npython t.py $Q $R',
        'C="python t.py \\\n  --a 1"\n$C --b\neval "$C --c"\npython t.py \\\n  --d \\\n  --e=1 # note',
        'G=4,5,6; IFS=, read -ra L <<< "$G"; python t.py ${#L[@]} ${L[2]}',
        ': "${N:=3}"; (N=9); python t.py $N 2>/dev/null --late | cat',
    ],
)
def test_words_are_those_that_bash_makes(script):
    stand_in = "python() { printf '%s\\0' python \"$@\"; echo; }\n"
    printed = subprocess.run(["bash", "-c", stand_in + script], capture_output=True, text=True, check=True).stdout
    reading = read_shell(script, {}, Path.cwd(), None, None)
    assert [command.words for command in reading.commands] == [line.split("\0")[:-1] for line in printed.splitlines()]


@pytest.mark.parametrize(
    "command",
    [
        "$ torchrun \\ --nproc_per_node 4 \\ train.py",
        "!torchrun \\  \n  --nproc_per_node=4 \\\r\n\ttrain.py",
        "cd sub && nohup env A=1 uv run --no-sync /opt/bin/torchrun --nproc_per_node=4 ../train.py > log 2>&1 &",
        "source sub/settings.sh\ntime torchrun --nproc_per_node=$((2 * $(nvidia-smi -L | wc -l) * ONE)) train.py",
        "bash sub/run.sh 4",
        "torchrun\\ --nproc_per_node 4\\ train.py\\ --lr 1",
        "(env) me@box:~/work$ torchrun --nproc_per_node 4 train.py",
        "[me@box work]$ torchrun --nproc_per_node 4 train.py",
        "```bash\ntorchrun --nproc_per_node 4 train.py\n```",
        "%env CUDA_VISIBLE_DEVICES=0\n!torchrun --nproc_per_node 2 train.py",
        sbatch("-N 2", "--gres=gpu:2  # two")
        + 'L="accelerate launch --multi_gpu --num_processes $((SLURM_NNODES * 4)) '
        '--num_machines $SLURM_NNODES --machine_rank \\$SLURM_PROCID"\nsrun $MORE --label bash -c "$L train.py"',
        "srun bash <<END\ntorchrun --nproc_per_node 4 train.py\nEND",
    ],
)
def test_commands_as_people_write_them(command):
    Path("sub").mkdir()
    Path("sub/settings.sh").write_text("ONE=1\n")
    Path("sub/run.sh").write_text('cd "$(dirname "$0")/.."\ntorchrun --nproc_per_node "${1:-1}" train.py\n')
    assert codes(command, T4) == ["too-many-processes"]


@pytest.mark.parametrize(
    "save", [lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.replace("  ", "\t")]
)
def test_files_as_people_save_them(save):
    files = {
        "run.sh": sbatch("--gres=gpu:1") + "accelerate launch \\\n  --config_file c.yaml train.py\n",
        "c.yaml": "# ours\n" + FILES["by_file.yaml"].replace("2\n", "2  # two\n"),
        "z3.json": '{\n  // see http://x\n  "zero_optimization": {"stage": 3,},  # last\n}\n',
        "train.py": f"{HEAD}if True:\n  {AUTO}\n",
    }
    for name, text in files.items():
        Path(name).write_bytes(save(text).encode())
    first, second = check("run.sh", devices=A100).findings
    assert (first.code, first.file, first.line) == ("too-many-processes", "run.sh", 5)
    assert (second.code, second.file, second.line) == ("map-under-sharding", "train.py", 6)


def test_the_default_accelerate_config_counts_unless_another_is_named():
    Path("hf/accelerate").mkdir(parents=True)
    Path("hf/accelerate/default_config.yaml").write_text(FILES["ddp.yaml"])
    assert "default_config.yaml" in check("accelerate launch train.py", devices=T4).findings[0].message
    assert codes("accelerate launch --config_file alone.yaml train.py", T4) == []


def test_a_list_of_gpus_is_corrected_to_what_was_meant():
    assert check("CUDA_VISIBLE_DEVICES=[4-5] " + TWO, devices=A100).corrected == ["CUDA_VISIBLE_DEVICES=4,5 " + TWO]
    assert check("accelerate launch --gpu_ids 1,5 --num_processes 2 train.py", devices=T4).corrected == []


def test_a_placeholder_stays_in_the_corrected_command():
    found = check("torchrun --nproc_per_node 4 train.py --team <your team> --lr 1", devices=T4)
    assert found.corrected == ['torchrun --nproc_per_node 2 train.py --team "<your team>" --lr 1']


def test_what_is_wrong_on_any_machine_is_found_with_no_gpu_here(monkeypatch):
    nvml.install(monkeypatch, [])
    assert codes("CUDA_VISIBLE_DEVICES=3 " + TWO) == ["too-many-processes", "not-checked"]
    assert codes("CUDA_VISIBLE_DEVICES=3,3 " + TWO) == ["unknown-device", "not-checked"]
    assert codes("CUDA_VISIBLE_DEVICES=3,4 " + TWO) == codes(TWO) == ["not-checked"]


def test_what_is_not_known_is_a_warning_and_nothing_runs():
    Path("train.py").write_text("open('ran', 'w')")
    found = check("touch ran; torchrun --nproc_per_node $(touch ran) train.py --bf16 --deepspeed no.json", devices=T4)
    assert [each.code for each in found.findings] == ["bf16-unsupported", "not-checked", "not-checked"]
    assert found.corrected == ['torchrun --nproc_per_node "$(touch ran)" train.py --deepspeed no.json --fp16']
    assert not Path("ran").exists()


@settings(max_examples=40)
@given(st.lists(st.text(" ab$`;'\"*()é#&|", max_size=8), max_size=3))
def test_a_corrected_command_keeps_each_argument(arguments):
    (corrected,) = check(shlex.join(["torchrun", "--nproc_per_node=4", "train.py", *arguments]), devices=T4).corrected
    assert shlex.split(corrected) == ["torchrun", "--nproc_per_node=2", "train.py", *arguments]


PIECES = [
    *" \n\\'\"$(){}[]=;&|<#`",
    "torchrun ",
    "srun ",
    "accelerate launch ",
    "deepspeed ",
    "python ",
    "-m ",
    "bash -c ",
]
PIECES += [
    "--num_gpus",
    "--include ",
    "--num_machines 0 ",
    "A",
    "0",
    "if ",
    "for ",
    "case ",
    "export ",
    "train.py ",
    "sbatch ",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_text_gets_an_answer(pieces):
    found = check("python train.py; " + "".join(pieces), devices=T4)
    assert json.loads(json.dumps(found.to_dict()))["ok"] == found.ok


def test_scripts_that_never_end_are_left():
    assert "too long or too deeply" in check("f() { f; f; }; f", devices=T4).findings[0].message
    Path("big.sh").write_text("#" * 3 * 2**20)
    for name, cause in {"big.sh": "larger than the limit of 2 MiB", "gone.sh": "was not found"}.items():
        with pytest.raises(InputError, match=cause):
            check(name)


def test_secrets_are_not_repeated():
    found = check("HF_TOKEN=hf_aB3aB3aB3aB3 torchrun --nproc_per_node 4 train.py --api-key hunter22", devices=T4)
    assert found.corrected == ['HF_TOKEN="$HF_TOKEN" torchrun --nproc_per_node 2 train.py --api-key [hidden]']
    harmless = f"torchrun --nproc_per_node 2 train.py --pad_token abcd --revision {'0a' * 20} --name hf_llama3_run"
    assert check(harmless.replace(" 2 ", " 4 "), devices=T4).corrected == [harmless]


def test_a_taken_port(monkeypatch):
    nvml.install(monkeypatch, ["T4"] * 2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        found = check(f"torchrun --nproc_per_node 2 --master_port {port} train.py")
        assert not found.ok and f"Port {port}" in found.findings[0].message and codes(found.corrected[0]) == []
        assert check(f"accelerate launch --main_process_port {port} train.py").findings[0].severity == "warning"
        assert codes(f"torchrun --nnodes 2 --node_rank 1 --master_port {port} train.py") == []
    assert codes(f"deepspeed --master_port {port} train.py") == []


def test_a_busy_gpu_matters_only_if_it_is_used(monkeypatch):
    nvml.install(monkeypatch, ["A6000"] * 4, taken=[1])
    (finding,) = check(TWO).findings
    assert finding.code == "busy-device" and "GPU 1" in finding.message and "pid" in finding.message
    assert "0,2,3" in finding.fix and codes("CUDA_VISIBLE_DEVICES=2,3 " + TWO) == []


def test_leaving_the_gpus_that_the_scheduler_gave(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert codes("CUDA_VISIBLE_DEVICES=0,1 " + TWO, A100) == ["outside-allocation"]
    assert codes(TWO, A100) == codes("CUDA_VISIBLE_DEVICES=5 python train.py", A100) == []


@pytest.mark.parametrize(("driver", "expected"), [("535.54.03", ["p2p-unsupported"]), ("550.54.14", [])])
def test_peer_copies_depend_on_the_driver(driver, expected, monkeypatch):
    nvml.install(monkeypatch, ["RTX4090"] * 2, driver=driver)
    assert codes(TWO) == expected


def test_this_machine(monkeypatch):
    options = {"taken": [0], "driver": "535.54.03", "cuda": (12, 2)}
    nvml.install(monkeypatch, ["H100"] * 2, **options)
    found = loadmaster.check()
    assert [finding.code for finding in found.findings] == ["driver-mismatch", "busy-device"]
    assert "used by" in found.machine[0] and "NVLink joins 0,1" in found.machine[2]
    nvml.install(monkeypatch, ["H100"] * 2, build=replace(nvml.CU130, cuda=(12, 8)), **options)
    assert loadmaster.check().ok
