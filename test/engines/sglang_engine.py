"""A whole SGLang engine on two CPU ranks. It prints its tokens, transformers', and the counts."""

import json

import huggingface_hub
import sglang
import torch
import transformers

PROMPT, TOKENS = "Once upon a time, in a small village,", 16


def main():
    files = ["*.json", "*.txt", "*.safetensors"]
    folder = huggingface_hub.snapshot_download(
        "distilbert/distilgpt2", allow_patterns=files, ignore_patterns="*/*"
    )
    engine = sglang.Engine(
        model_path=folder,
        device="cpu",
        dtype="float32",
        tp_size=2,
        attention_backend="torch_native",
        max_total_tokens=1024,
        host="127.0.0.1",
        log_level="info",
    )
    try:
        result = engine.generate(PROMPT, {"temperature": 0, "max_new_tokens": TOKENS})
        counts = engine.get_server_info()["internal_states"][0]["onehop_counts"]
    finally:
        engine.shutdown()
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:]
    print("result:", json.dumps([result["output_ids"], expected.tolist(), counts]))


if __name__ == "__main__":
    main()
