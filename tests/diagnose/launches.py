"""Launches with a fault, and near misses. Each is a command, the body of train.py, and the machine."""

HEAD = """\
import argparse, os, torch
from accelerate import Accelerator, PartialState
from peft import PeftModel
from transformers import AutoModelForCausalLM as M, BitsAndBytesConfig, Trainer, TrainingArguments
"""
FILES = {
    "ddp.yaml": "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 8\ngpu_ids: all\n",
    "ids.yaml": "distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 0,1\nmixed_precision: bf16\n",
    "alone.yaml": "distributed_type: 'NO'\nnum_processes: 1\n",
    "fsdp.yaml": "distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_sharding_strategy: FULL_SHARD\n",
    "zero3.yaml": "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  zero_stage: 3\n",
    "by_file.yaml": (
        "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: z3.json\n"
    ),
    "z3.json": '{"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}',
    "z2.json": '{"zero_optimization":{"stage":2},"bf16":{"enabled":true}}',
    "job.yaml": "bf16: true\nlearning_rate: 2e-5\n",
}
A100, T4, RTX, MIXED = "8xA100-80GB", "2xT4", "2xRTX4090", "1xRTX3090+1xA100-40GB"
TWO = "torchrun --standalone --nproc_per_node 2 train.py"
FSDP, ZERO3 = (f"accelerate launch --config_file {name}.yaml train.py" for name in ("fsdp", "zero3"))
AUTO = "model = M.from_pretrained('m', device_map='auto')"
TRAINER = "Trainer(M.from_pretrained('m'), TrainingArguments('out')).train()"
SET = "os.environ['CUDA_VISIBLE_DEVICES'] = '1'"
REENTRANT = "TrainingArguments('o', gradient_checkpointing=True, gradient_checkpointing_kwargs={'use_reentrant': %s}%s)"
NF4 = "M.from_pretrained('m', dtype=torch.bfloat16, quantization_config=BitsAndBytesConfig(load_in_4bit=True%s))"
BY_RANK = "torch.cuda.set_device(int(os.environ['SLURM_LOCALID']))"
SWITCHED = """
def load(args):
    options = dict(device_map='auto')
    if args.per_rank and int(os.environ.get('WORLD_SIZE', 1)) != 1:
        options['device_map'] = {'': int(os.environ.get('LOCAL_RANK') or 0)}
    return M.from_pretrained('m', **options)
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument('--per-rank', action='store_true')
    load(parser.parse_args())
if __name__ == '__main__':
    main()
"""
LOADER = """
class Loader:
    def __init__(self):
        self.where = 'auto'
        %s
    def spread(self):
        self.where = {'': int(os.environ['LOCAL_RANK'])}
    def load(self):
        return M.from_pretrained('m', device_map=self.where)
Loader().load()
"""


def sbatch(*directives):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {each}\n" for each in directives) + "\nmodule load cuda\n"


# For each code: those that have the fault, and those that come close.
LAUNCHES = {
    "too-many-processes": (
        [
            ("CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --num_processes=8 train.py", "", A100),
            ("export CUDA_VISIBLE_DEVICES=0,1; accelerate launch --config-file ddp.yaml train.py", "", A100),
            ("accelerate launch --gpu_ids 0,1 train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=0 accelerate launch --num_processes 2 train.py", "", A100),
            ("accelerate launch --multi_gpu --num_machines 2 --num_processes 8 train.py", "", T4),
            ("python3 -u -m torch.distributed.run --nproc-per-node 4 train.py", "", T4),
            ("python -m torch.distributed.launch --use_env --nproc_per_node=4 train.py", "", T4),
            ("PET_NPROC_PER_NODE=4 torchrun train.py", "", T4),
            ("deepspeed --num_gpus 4 train.py", "", T4),
            ("torchrun --nproc_per_node 2 train.py", SET, A100),
            ("trl sft --num_processes 4 --model_name_or_path m", "", T4),
            (sbatch("--gres=gpu:a100:2") + "torchrun --nproc_per_node=4 train.py", "", A100),
            (
                sbatch("--ntasks-per-node=4", "--gpus-per-task=1") + "srun torchrun --nproc_per_node=4 train.py",
                "",
                A100,
            ),
            (
                sbatch("-N 2", "--ntasks-per-node 4", "--gres=gpu:4") + "srun torchrun --nproc_per_node=4 train.py",
                "",
                A100,
            ),
            (sbatch("--ntasks-per-node=4", "--gpus-per-task=1") + "srun python train.py", BY_RANK, A100),
            ("srun -N1 -n8 --gres=gpu:4 python train.py", "", A100),
            ("$PYTHON -m torch.distributed.run --nproc_per_node 4 train.py", "", T4),
            ("srun --ntasks=4 --gpus-per-task=1 python train.py", BY_RANK.replace("])", "]) % 4"), A100),
            (
                "srun --ntasks-per-node=2 --tres-per-task=gres/gpu:1 python train.py",
                "M.from_pretrained('m', device_map={'': int(os.environ['SLURM_LOCALID'])})",
                A100,
            ),
        ],
        [
            ("CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --num_processes=4 train.py --num_processes 8", "", A100),
            ("accelerate launch --config_file ddp.yaml --num_processes 2 train.py", "", T4),
            ("accelerate launch --multi_gpu --num_machines 2 --num_processes 16 train.py", "", A100),
            ("accelerate launch --cpu --num_processes 4 train.py", "", T4),
            ("torchrun --nnodes 4 --nproc_per_node gpu train.py", "", T4),
            ("CUDA_VISIBLE_DEVICES= torchrun --nproc_per_node 4 train.py", "", T4),
            ("# torchrun --nproc_per_node 8 train.py\necho torchrun --nproc_per_node 8\n" + TWO, "", T4),
            (sbatch("--ntasks-per-node=4", "--gpus-per-node=4") + "srun python train.py", BY_RANK, A100),
            (sbatch("--ntasks=4", "--gpus-per-task=1") + "srun python train.py", "torch.cuda.set_device(0)", A100),
            (
                sbatch("-N2", "--ntasks-per-node=4", "--gres=gpu:4") + "srun -n2 torchrun --nproc_per_node=4 train.py",
                "",
                A100,
            ),
            ("srun -N1 -n4 --gpus-per-task=1 --tres-bind=gres/gpu:none python train.py", BY_RANK, A100),
            (sbatch("--gres=gpu:{{count}}") + TWO, "", A100),
            ("torchrun --nproc_per_node 4 train.py --device cpu", "", T4),
            (f"{TWO}\nexit 0\ndeepspeed --num_gpus 4 train.py", "", T4),
            (f"A=two\ncase $A in\nfour|big) deepspeed --num_gpus 4 train.py;;\nt*) {TWO};;\nesac", "", T4),
            (f"N=2\nif (( N >= 4 )); then deepspeed --num_gpus 4 train.py; else {TWO}; fi", "", T4),
        ],
    ),
    "unknown-device": (
        [
            ("CUDA_VISIBLE_DEVICES=0,9,1 python train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=1,1 " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES=1,2,1 " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES=cuda:0 python train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=GPU-8932f937,GPU-1b2c deepspeed train.py", "", A100),
            ("deepspeed --include localhost:2,3 train.py", "", T4),
            ("CUDA_VISIBLE_DEVICES=0-3 " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES=[0,1] " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES='2 3' " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES=0\uff0c1 " + TWO, "", A100),
        ],
        [
            ("CUDA_VISIBLE_DEVICES=GPU-8932f937,GPU-1b2c " + TWO, "", A100),
            ("CUDA_VISIBLE_DEVICES=-1 python train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES='7, 0,' " + TWO, "", A100),
        ],
    ),
    "device-order": (
        [("CUDA_VISIBLE_DEVICES=1 python train.py", "", MIXED)],
        [
            ("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 python train.py", "", MIXED),
            ("python train.py", "os.environ['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'", MIXED),
        ],
    ),
    "outside-allocation": (
        [
            ("CUDA_VISIBLE_DEVICES=4,5 accelerate launch --config_file ids.yaml train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=4,5 deepspeed --num_gpus=2 train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=4,5 deepspeed -i localhost:0,1 train.py", "", A100),
            (sbatch("--gpus=2") + "deepspeed --include localhost:4,5 train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=4,5\n" + TWO, "", A100),
        ],
        [
            ("CUDA_VISIBLE_DEVICES=0,1 deepspeed --num_gpus=2 train.py", "", A100),
            ("CUDA_VISIBLE_DEVICES=4,5 accelerate launch --config_file ids.yaml --gpu_ids all train.py", "", A100),
            ("deepspeed --include localhost:4,5 train.py", "", A100),
        ],
    ),
    "late-visibility": (
        [
            ("python train.py", f"print(torch.cuda.is_available())\n{SET}", A100),
            ("python train.py", f"def pick():\n    {SET}\nx = torch.ones(1).to('cuda')\npick()", A100),
            ("python train.py", "import bitsandbytes\nos.environ.update(CUDA_VISIBLE_DEVICES='1')", A100),
            ("python train.py", f"torch.cuda.device_count()\n{SET}", A100),
        ],
        [
            ("python train.py", f"{SET}\ntorch.cuda.is_available()", A100),
            ("python train.py", f"def run():\n    torch.cuda.set_device(0)\n{SET}\nrun()", A100),
            ("python train.py", f"settings = RunConfig(device='cuda')\n{SET}", A100),
        ],
    ),
    "port-in-use": (
        [
            (
                "deepspeed --master_port 21987 -i localhost:0 train.py &\ndeepspeed --master_port 21987 -i "
                "localhost:1 train.py",
                "",
                A100,
            )
        ],
        [("deepspeed --master_port 21987 train.py &\nwait\ndeepspeed --master_port 21987 train.py", "", A100)],
    ),
    "bf16-unsupported": (
        [
            ("accelerate launch --config_file ids.yaml train.py", "", T4),
            (TWO + " --bf16 --lr 1", "", "2xV100"),
            (TWO + " --config job.yaml", "", T4),
            ("deepspeed train.py --deepspeed z2.json", "", T4),
            (TWO, "TrainingArguments('o', bf16=torch.cuda.is_bf16_supported())", T4),
            (TWO, "M.from_pretrained('m', torch_dtype=torch.bfloat16)", T4),
            ("ACCELERATE_MIXED_PRECISION=bf16 " + TWO, "", T4),
            (TWO + " --precision bf16-mixed", "", T4),
            (TWO, "torch.set_default_dtype(torch.bfloat16)", T4),
        ],
        [
            ("accelerate launch --config_file ids.yaml --mixed_precision fp16 train.py", "", T4),
            (TWO + " --bf16 False", "", T4),
            (TWO + " --bf16", "", A100),
            ("deepspeed train.py --deepspeed z3.json", "", T4),
            (TWO, "TrainingArguments('o', bf16=torch.cuda.get_device_capability()[0] >= 8)", T4),
            (TWO, "torch.autocast('cuda', dtype=torch.bfloat16, enabled=False)", T4),
            (TWO, "TrainingArguments('o', bf16=True) if torch.cuda.get_device_properties(0).major > 7 else None", T4),
        ],
    ),
    "p2p-unsupported": (
        [(TWO, "", RTX), ("NCCL_P2P_DISABLE=0 deepspeed train.py", "", RTX), ("python train.py", AUTO, RTX)],
        [("NCCL_P2P_DISABLE=1 " + TWO, "", RTX), ("accelerate launch train.py", "", RTX), (TWO, "", "2xRTX3090")],
    ),
    "map-under-launcher": (
        [
            (TWO, AUTO, A100),
            (TWO, SWITCHED, A100),
            (TWO + " auto", "import sys\nM.from_pretrained('m', device_map=sys.argv[1])", A100),
            ("accelerate launch train.py", "where = {'': 0}\nM.from_pretrained('m', device_map=where)", A100),
            (TWO, "M.from_pretrained('m', device_map={'': torch.cuda.current_device()})", A100),
            ("deepspeed train.py --deepspeed z2.json", AUTO, A100),
            (
                TWO,
                "import fire\ndef go(where='auto'):\n    M.from_pretrained('m', device_map=where)\nfire.Fire(go)",
                A100,
            ),
            (TWO, "def load(**more):\n    M.from_pretrained('m', **more)\nload(device_map='auto')", A100),
            (TWO, "class Settings:\n    where = 'auto'\nM.from_pretrained('m', device_map=Settings().where)", A100),
            (TWO, "M.from_pretrained('m', device_map={'where': 'auto'}.get('where'))", A100),
            (TWO, LOADER % "", A100),
        ],
        [
            ("python train.py", AUTO, A100),
            (TWO + " --per-rank", SWITCHED, A100),
            ("accelerate launch --config_file alone.yaml train.py", AUTO, A100),
            (TWO, "M.from_pretrained('m', device_map={'': PartialState().process_index})", A100),
            (TWO, f'# {AUTO}\nprint("{AUTO}")\ndef unused():\n    {AUTO}', A100),
            (TWO, LOADER % "self.spread()", A100),
            (TWO, "more = {'device_map': 'auto'}\ndel more['device_map']\nM.from_pretrained('m', **more)", A100),
            (TWO, "M.from_pretrained('m', device_map='auto', max_memory={PartialState().process_index: '9GB'})", A100),
        ],
    ),
    "map-under-sharding": (
        [
            (FSDP, AUTO, A100),
            (ZERO3, "M.from_pretrained('m', device_map={'': Accelerator().device})", A100),
            ("accelerate launch --config_file by_file.yaml train.py", AUTO, A100),
            (TWO, f"TrainingArguments('o', deepspeed='z3.json')\n{AUTO}", A100),
            (TWO + " --fsdp 'full_shard auto_wrap'", AUTO, A100),
        ],
        [
            (ZERO3, "M.from_pretrained('m', device_map=None)", A100),
            (
                "accelerate launch --config_file zero3.yaml --zero_stage 2 train.py",
                "M.from_pretrained('m', device_map='cuda')",
                A100,
            ),
        ],
    ),
    "quantized-sharding": (
        [
            (FSDP, "BitsAndBytesConfig(load_in_8bit=True)", A100),
            (FSDP, NF4 % "", A100),
            (ZERO3, NF4 % ", bnb_4bit_quant_storage=torch.float16", A100),
            (ZERO3 + " --load_in_8bit", "", A100),
            (FSDP, "M.from_pretrained('m', quantization_config={'load_in_8bit': True})", A100),
        ],
        [(FSDP, NF4 % ", bnb_4bit_quant_storage='bfloat16'", A100), (TWO, NF4 % "", A100)],
    ),
    "accidental-data-parallel": (
        [("python train.py", TRAINER, T4), ("accelerate launch --num_processes 1 train.py", TRAINER, T4)],
        [
            ("CUDA_VISIBLE_DEVICES=0 python train.py", TRAINER, T4),
            ("python train.py", f"{SET}\n{TRAINER}", T4),
            ("python train.py", f"{AUTO}\nTrainer(model).train()", T4),
            ("python train.py", "M.from_pretrained('m').cuda()", T4),
            (TWO, TRAINER, T4),
            ("python train.py", "class Trainer:\n    pass\nTrainer()", T4),
        ],
    ),
    "crowded-first-gpu": (
        [
            (TWO, "model.load_adapter('a', 'b')", A100),
            (TWO, "PeftModel.from_pretrained(model, 'a')", A100),
            (TWO, "optimizer.load_state_dict(torch.load('optimizer.pt'))", A100),
            (TWO, "device = torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')\nmodel.to(device)", A100),
            (TWO, "saved = torch.load('last.pt')", A100),
        ],
        [
            (TWO, "model.load_adapter('a', 'b', torch_device='cpu')", A100),
            (TWO, "torch.load('optimizer.pt', map_location=f\"cuda:{os.environ['LOCAL_RANK']}\")", A100),
            (TWO, "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))\nmodel.cuda()", A100),
            ("python train.py", "model.load_adapter('a', 'b')", A100),
            (TWO, "CARD = 0\ndef f():\n    global CARD\n    CARD = int(os.environ['RANK'])\nf()\nmodel.to(CARD)", A100),
            (TWO, "rows = torch.load('dataset.pt')", A100),
        ],
    ),
    "marked-ready-twice": (
        [
            (TWO, REENTRANT % (True, ""), A100),
            (TWO + """ --gradient_checkpointing --gradient_checkpointing_kwargs '{"use_reentrant": true}'""", "", A100),
            (TWO, "model.gradient_checkpointing_enable({'use_reentrant': True})", A100),
            (TWO, "TrainingArguments('o', gradient_checkpointing=True, ddp_find_unused_parameters=True)", A100),
        ],
        [
            (TWO, REENTRANT % (False, ""), A100),
            (TWO, REENTRANT % (True, ", ddp_find_unused_parameters=False"), A100),
            (FSDP, REENTRANT % (True, ""), A100),
            ("CUDA_VISIBLE_DEVICES=0 python train.py", REENTRANT % (True, ""), A100),
        ],
    ),
}
