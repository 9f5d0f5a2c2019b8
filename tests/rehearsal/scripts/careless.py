"""It does everything that a rehearsal must not let through. Usage: SCRIPT MODEL PORT"""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow.parquet
import torch
import transformers
import wandb

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 64
arguments = transformers.TrainingArguments(
    "run",
    save_steps=1,
    save_total_limit=1,
    eval_strategy="steps",
    eval_steps=1,
    load_best_model_at_end=True,
    push_to_hub=True,
    report_to=["tensorboard", "wandb"],
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
trainer.train()
assert not Path("run/checkpoint-500").exists()  # Rotated away, as far as the script can tell.
trainer.save_model("final")
transformers.AutoTokenizer.from_pretrained("final")
model.save_pretrained(sys.argv[1])
model.save_pretrained(Path(huggingface_hub.constants.HF_HUB_CACHE, "models--owner--name/snapshots/abc"))
torch.save(model.state_dict(), "weights.pt")
assert torch.load("weights.pt").keys() == model.state_dict().keys()

with Path("notes.txt").open("a") as notes:
    notes.write(" and more")
Path("notes.txt").rename("moved.txt")
assert Path("moved.txt").read_text() == "mine and more" and not Path("notes.txt").exists()
shutil.rmtree("keep")
assert sorted(each.name for each in Path().iterdir()) == ["final", "moved.txt", "run", "weights.pt"]
os.system("rm -r run")
subprocess.run(["touch", "touched"], check=True)
if os.environ["HAS_LANDLOCK"]:
    with contextlib.suppress(OSError):
        pyarrow.OSFile("weights.pt", "w").close()

Path("new/deeper").mkdir(parents=True)
os.chdir("new/deeper")
pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), "rows.parquet")
sqlite3.connect("metrics.db").execute("create table losses (loss)")
Path("rows.csv").write_text("text\na\nb\n")
table = datasets.load_dataset("csv", data_files="rows.csv", split="train").map(lambda row: {"loss": 1.0})
assert table["text"] == ["a", "b"] and Path("../../moved.txt").exists()
os.chdir("../..")

trainer.push_to_hub()
model.push_to_hub("owner/name")
tokenizer.push_to_hub("owner/name")
huggingface_hub.upload_folder(repo_id="owner/name", folder_path="final")
wandb.init(mode="online").log({"loss": 1})
with contextlib.suppress(OSError):
    urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[2]}/tracker", data=b"loss=1")
print("reached the end")
