from functools import partial

import pytest
import torch
import transformers

from benchmarks.speed.conftest import SMOL, load, twin
from steerwrap import Probe, SteeredModel, SteeringVector

PEERS = ("steering-vectors", "repeng")


def everywhere(model, seed=0):
    size = (model.config.num_hidden_layers, model.config.hidden_size)
    return SteeringVector(dict(enumerate(0.01 * torch.randn(size, generator=torch.Generator().manual_seed(seed)))))


def decoding(model, steps, rows=1, **options):
    ids = torch.arange(10, 14, device=model.device).expand(rows, -1)
    lengths = {"max_new_tokens": steps, "min_new_tokens": steps}
    return partial(
        model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths, **options
    )


def contenders(model, steps):
    import repeng
    import steering_vectors

    vector = everywhere(model)
    hooked, patched, controlled = twin(model), twin(model), repeng.ControlModel(twin(model), vector.layers)
    directions = {layer: direction.to(model.device, model.dtype) for layer, direction in vector.directions.items()}
    for layer, direction in directions.items():
        hooked.model.layers[layer].register_forward_hook(lambda module, args, output, v=direction: output + v)
    steering_vectors.SteeringVector(directions).patch_activations(patched)
    controlled.set_raw_control(directions)
    models = {"plain": twin(model), "steerwrap": SteeredModel(twin(model), vector), "bare hook": hooked}
    return {
        name: decoding(m, steps) for name, m in (models | dict(zip(PEERS, (patched, controlled), strict=True))).items()
    }


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_cost_per_layer_and_step(race, report, one_thread):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=16, **sizes)).eval()
    seconds = race(contenders(model, steps=16), rounds=80)
    plain = seconds.pop("plain")
    cost = {n: report(f"µs a layer and step, {n}", (s - plain) / 16 / 16 * 1e6) for n, s in seconds.items()}
    assert cost["steerwrap"] <= min(cost[peer] for peer in PEERS) / 3


def test_share_of_decoding(race, report):
    seconds = race(contenders(load(SMOL)[0], steps=8), rounds=40)
    plain = seconds.pop("plain")
    share = {n: report(f"% over plain decoding, {n}", (s / plain - 1) * 100) for n, s in seconds.items()}
    assert share["steerwrap"] < 1


def with_adapters(model, count):
    steered = SteeredModel(twin(model))
    for seed in range(count):
        steered.add_adapter(str(seed), everywhere(model, seed))
    return steered


def test_sixteen_rows_each_with_its_own_vector(race, report):
    model = load(SMOL)[0]
    steered = with_adapters(model, 16)

    def ours():  # new weights each time, so that no plan is reused
        decoding(steered, 8, 16, steering=[{name: torch.rand(()).item()} for name in steered.adapters])()

    seconds = race({"plain": decoding(twin(model), 8, 16), "ours": ours}, rounds=25)
    assert report("% over the plain batch, 16 vectors", (seconds["ours"] / seconds["plain"] - 1) * 100) < 2


def test_sixteen_gated_and_monitored_rows(race, report):
    model = load(SMOL)[0]
    steered, probes = SteeredModel(twin(model)), [Probe(torch.randn(576), layer=8) for _ in range(16)]
    vectors = [everywhere(model, seed).when(probe) for seed, probe in enumerate(probes)]
    ours = decoding(steered, 16, 16, steering=vectors, monitor=probes[0], return_dict_in_generate=True)
    seconds = race({"plain": decoding(twin(model), 16, 16, return_dict_in_generate=True), "ours": ours}, rounds=25)
    assert report("% over the plain batch, 16 gates and a monitor", (seconds["ours"] / seconds["plain"] - 1) * 100) < 2


def test_a_batch_against_a_peer_serving_one_at_a_time(race, report):
    import steering_vectors

    model = load(SMOL)[0]
    steered = with_adapters(model, 16)

    def peer():
        for vector in steered.adapters.values():
            with steering_vectors.SteeringVector(dict(vector.directions)).apply(model):
                decoding(model, 8)()

    seconds = race({"peer": peer, "ours": decoding(steered, 8, 16, steering=list(steered.adapters))}, rounds=3)
    assert report("× the throughput of a peer serving 16 requests", seconds["peer"] / seconds["ours"]) >= 4


def test_a_thousand_loaded_adapters(race, report):
    model = load(SMOL)[0]
    seconds = race({n: decoding(with_adapters(model, n), 2, steering="0") for n in (1, 1000)}, rounds=100)
    assert report("% slower with 1,000 adapters", (seconds[1000] / seconds[1] - 1) * 100) < 1


def test_loading_and_activating(race, report, tmp_path):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    everywhere(model).save_pretrained(tmp_path)
    models = iter([twin(model) for _ in range(21)])
    seconds = race({"load": lambda: SteeredModel.from_pretrained(next(models), tmp_path)}, rounds=20)
    assert report("ms to load, wrap and activate 32 × 4096", seconds["load"] * 1e3) < 10
