"""What each of test_accelerate.py's two processes runs. It saves its results in the folder given."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from toy_models import toy_model
from transformers import Trainer, TrainingArguments

folder = Path(sys.argv[1])
batches = torch.load(folder / "batches.pt")
accelerator = Accelerator(cpu=True)
results = {"world size": accelerator.num_processes}


def loss_on_all_processes(model, batch):
    """Gradients are averaged over processes, so each divides by the mean number of labels."""
    labels = accelerator.reduce((batch["labels"] != -100).sum().float(), "mean")
    return model(**batch, num_items_in_batch=labels).loss


model = toy_model().train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(batches, batch_size=1, collate_fn=lambda one: one[0])
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    accelerator.backward(loss_on_all_processes(model, batch))
    optimizer.step()
    optimizer.zero_grad()
results["plain loop"] = accelerator.unwrap_model(model).state_dict()

model = toy_model().train()
mesh = init_device_mesh("cpu", (2,))
for part in (*model.model.encoder.layers, *model.model.decoder.layers, model):
    fully_shard(part, mesh=mesh)
register_fsdp_forward_method(model, "generate")
loss_on_all_processes(model, batches[accelerator.process_index]).backward()
results["sharded"] = all(weight.to_local().numel() < weight.numel() for weight in model.parameters())
results["sharded gradients"] = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
model.save_pretrained(
    folder / "sharded", state_dict={name: weight.full_tensor() for name, weight in model.named_parameters()}
)
source = batches[accelerator.process_index]["input_ids"]
results["sharded translations"] = model.eval().generate(source, max_new_tokens=6, synced_gpus=True)

model = toy_model()
arguments = TrainingArguments(
    folder / "trainer",
    **{"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
    **{"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True},
)
Trainer(model, arguments, lambda one: one[0], batches).train()
results["trainer"] = model.state_dict()

torch.save(results, folder / f"results-{accelerator.process_index}.pt")
accelerator.end_training()
