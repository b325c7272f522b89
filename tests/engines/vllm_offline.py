"""Runs inside vLLM's own environment: reads a job, and writes each request's greedy tokens or timings."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

if os.environ.get("TRITON_INTERPRET"):  # the V2 runner needs Triton, whose interpreter will do on a CPU
    import triton.backends

    triton.backends.backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))

if __name__ == "__main__":
    import vllm

    job = json.loads(Path(sys.argv[1]).read_text())
    if job.get("without_salt"):
        from steerwrap.serving.catalogue import Catalogue

        Catalogue.admit = lambda *_: None
    llm = vllm.LLM(**job["engine"])

    def generate(requests):
        settings = {"temperature": 0, "max_tokens": job["tokens"], "ignore_eos": True}
        params = [vllm.SamplingParams(**settings, extra_args={"steering": choice}) for _, choice in requests]
        return llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], params, use_tqdm=False)

    def report(requests):
        start, outputs = time.perf_counter(), generate(requests)
        tokens, cached = [list(o.outputs[0].token_ids) for o in outputs], [o.num_cached_tokens for o in outputs]
        return {"seconds": time.perf_counter() - start, "tokens": tokens, "cached": cached}

    # One line in and one line out for each batch, so that two engines can take turns.
    print("READY", flush=True)
    for line in sys.stdin:
        print("RESULT", json.dumps(report(json.loads(line))), flush=True)
