"""Runs inside vLLM's own environment: reads a job, and writes each request's greedy tokens."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

if os.environ.get("TRITON_INTERPRET"):  # the V2 runner needs Triton, whose interpreter will do on a CPU
    import triton.backends

    triton.backends.backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))

if __name__ == "__main__":
    import vllm

    job = json.loads(Path(sys.argv[1]).read_text())
    if job.get("without_salt"):
        from steerwrap.serving.vllm.catalogue import Catalogue

        Catalogue.admit = lambda *_: None
    from vllm.v1.core.sched.scheduler import Scheduler

    preempt, preempted = Scheduler._preempt_request, []
    Scheduler._preempt_request = lambda *args, **kwargs: (preempted.append(1), preempt(*args, **kwargs))[1]
    llm = vllm.LLM(**job["engine"])

    def generate(requests):
        settings = {"temperature": 0, "max_tokens": job["tokens"], "ignore_eos": True}
        params = [vllm.SamplingParams(**settings, extra_args={"steering": choice}) for _, choice in requests]
        return llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], params, use_tqdm=False)

    def report(requests):
        outputs = generate(requests)
        tokens, cached = [list(o.outputs[0].token_ids) for o in outputs], [o.num_cached_tokens for o in outputs]
        return {"tokens": tokens, "cached": cached, "preempted": len(preempted)}

    # One line in and one line out for each batch, so that two engines can take turns.
    print("READY", flush=True)
    for line in sys.stdin:
        print("RESULT", json.dumps(report(json.loads(line))), flush=True)
