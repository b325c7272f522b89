"""One test for each private name that steerwrap relies on, so that a failure here says what has moved upstream."""

import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from torch import nn

from steerwrap import UnsupportedModelError, mean_centred
from steerwrap.models import internals
from tests import tiny

ROOT = Path(__file__).parents[2]


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"""\b(torch|transformers)[\w.]*\._\w|\._modules|["']_(hf_|attn_|orig_|compiled_|tp_)""")
    sources = [path for path in ROOT.glob("steerwrap/**/*.py") if path.name != "internals.py"]
    assert not [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))]


def test_dynamo_skip_code_runs_a_frame_eagerly():
    def is_traced(tensor):
        return tensor + torch.compiler.is_dynamo_compiling()

    internals.never_trace(is_traced)
    assert torch.compile(is_traced, backend="eager")(torch.zeros(())) == 0


def test_assert_async_raises_inside_a_graph():
    checked = torch.compile(lambda x: (internals.assert_in_graph(x > 0, "no"), x + 1), backend="eager", fullgraph=True)
    checked(torch.ones(()))
    with pytest.raises(RuntimeError, match="no"):
        checked(-torch.ones(()))


def test_current_graph_task_id_tells_the_backward_pass():
    seen, weight = [internals.is_in_backward_pass()], torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: seen.append(internals.is_in_backward_pass()))
    (2 * weight).backward()
    assert seen == [False, True]


def test_orig_mod_is_the_compiled_module():
    module = nn.Linear(1, 1)
    assert internals.inside_compile_wrapper(torch.compile(module)) is module
    assert internals.inside_compile_wrapper(module) is None


def test_modules_holds_the_children():
    module, child = nn.Module(), nn.ReLU()
    internals.set_child(module, "child", child)
    assert list(module.children()) == [child]
    internals.set_child(module, "child", None)
    assert not list(module.children())


def test_a_shallow_copy_shares_parameters_and_nothing_else():
    module = nn.Linear(1, 1)
    module.register_buffer("table", torch.zeros(1))
    module.compile(backend=lambda *_: pytest.fail("the copy is compiled"))
    copy = internals.shallow_copy(module, lambda child: child)
    copy.register_forward_hook(lambda *_: "hooked")
    copy.table = torch.ones(1)
    module.bias = nn.Parameter(torch.ones(1))
    assert copy(torch.ones(1)) == "hooked" and copy.bias is module.bias
    assert not module._forward_hooks and module.table == 0


def test_apply_is_behind_to():
    seen, observer = [], internals.ConversionObserver()
    observer.converted = lambda convert: seen.append(convert(torch.zeros(1)).dtype)
    nn.Sequential(observer).half()
    assert seen == [torch.float16] and hasattr(nn.Module, internals.CONVERSION_METHOD)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_linear_pointwise_is_a_linear_layer():
    layer, inputs = nn.Linear(8, 4).requires_grad_(False), torch.ones(2, 3, 8)
    assert internals.HAS_ONEDNN
    for weight in (layer.weight, internals.onednn_pack(layer.weight)):
        tiny.close(internals.onednn_linear(inputs, weight, layer.bias), layer(inputs))


def test_hf_hook_knows_the_execution_device():
    offloaded = accelerate.cpu_offload(nn.Linear(1, 1), execution_device=torch.device("cpu"))
    assert offloaded.weight.is_meta and internals.execution_device(offloaded) == torch.device("cpu")


def test_sharded_weights_have_a_device_mesh():
    from torch.distributed.tensor import DTensor

    assert hasattr(DTensor, "device_mesh") and hasattr(transformers.PreTrainedModel, "tp_size")
    assert not internals.is_sharded(tiny.model())


def test_attn_implementation_is_on_the_config():
    assert internals.attention_implementation(tiny.model().config) == "sdpa"


def test_the_cache_keyword_is_known(kind):
    model = tiny.model(kind)
    assert isinstance(model(torch.tensor([[3]]))[internals.cache_keyword(model.forward)], transformers.Cache)


def test_an_unknown_cache_keyword_is_an_error():
    class Renamed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, memory: transformers.Cache | None = None, **kwargs):
            return super().forward(input_ids, cache=memory, **kwargs)

    with pytest.raises(UnsupportedModelError, match="memory="):
        mean_centred(Renamed(tiny.model().config), tiny.tokenizer(), tiny.SENTENCES[:2])


def test_continuous_batching_has_its_loop_and_its_sharing_flag():
    model, seen = tiny.model(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["cache"]), with_kwargs=True)
    paging = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=16, max_batch_tokens=16)
    manager = model.init_continuous_batching(transformers.GenerationConfig(max_new_tokens=1, eos_token_id=-1), paging)

    @contextmanager
    def context():
        seen.append("entered")
        yield

    internals.run_batching_thread_in(manager, context)
    manager.start()
    manager.get_result(manager.add_request([3, 4]), timeout=20)
    manager.stop()
    assert seen[0] == "entered" and internals.is_paged_cache(seen[-1]) and internals.shares_blocks(seen[-1])


def test_a_change_to_continuous_batching_is_an_error():
    with pytest.raises(UnsupportedModelError, match="allow_block_sharing"):
        internals.shares_blocks(SimpleNamespace())
    with pytest.raises(UnsupportedModelError, match="_run_generation_loop"):
        internals.run_batching_thread_in(SimpleNamespace(), None)
