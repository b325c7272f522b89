import gc

import hypothesis
import pytest
import torch

from tests import tiny

hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # the models are tiny, and the tests run in two processes


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.fixture(params=["gpt2", "llama"])
def kind(request):
    """Learned and rotary positions hide different faults."""
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer(chat=True).save_pretrained(folder)
    return folder
