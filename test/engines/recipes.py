"""The recipes of docs/engines.md, on a small random Llama. Run it with torchrun."""

import sys

import onehop
import torch
import torch.distributed as dist
import transformers

LAYERS = 2
ALL_REDUCES = 2 * LAYERS  # in a tensor-parallel forward pass


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def check_forward(model, group=None):
    tokens = torch.randint(256, (1, 9), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        before = onehop.counts(group)
        logits = model(tokens).logits
        after = onehop.counts(group)
        torch.testing.assert_close(logits, make_model()(tokens).logits, rtol=1e-4, atol=1e-4)
    assert after.onehop - before.onehop >= ALL_REDUCES and after.others == before.others


def run_transformers():
    folder = "model"
    make_model().save_pretrained(folder)  # Only rank 0 writes.
    dist.barrier()
    split = transformers.DistributedConfig(tp_size=dist.get_world_size())
    check_forward(
        transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=split)
    )


def run_deepspeed():
    import deepspeed

    deepspeed.comm.inference_all_reduce = deepspeed.comm.all_reduce
    split = {"tp_size": dist.get_world_size()}
    model = deepspeed.init_inference(make_model(), tensor_parallel=split, dtype=torch.float32)
    check_forward(model, model.mp_group)


def run_trainer():
    """One step of SGD, on one sample for each rank, is the step that one process takes on all."""
    size, rate = dist.get_world_size(), 0.5
    tokens = torch.randint(256, (size, 9), generator=torch.Generator().manual_seed(1))
    arguments = transformers.TrainingArguments(
        **{"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
        **{"optim": "sgd", "learning_rate": rate, "max_grad_norm": 0, "max_steps": 1},
        per_device_train_batch_size=1,
    )
    model, reference, before = make_model(), make_model(), onehop.counts()
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    assert onehop.counts().onehop > before.onehop
    reference(tokens, labels=tokens).loss.backward()
    for trained, start in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(trained, start - rate * start.grad, rtol=1e-4, atol=1e-5)


dist.init_process_group("onehop")
globals()[f"run_{sys.argv[1]}"]()
print(f"PASS {sys.argv[1]}", flush=True)
dist.destroy_process_group()
