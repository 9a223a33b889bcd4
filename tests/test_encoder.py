import numpy as np
import pytest
import torch

from opid import OpidError
from opid.encoder import Encoder

TEXTS = [f"text {'long ' * (n * 7 % 11)}{n}" for n in range(40)]  # several batches, in no order of length


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_batching_and_sorting_change_no_vector(tiny_model, pooling):
    encoder = Encoder(tiny_model, pooling, max_tokens=30)
    vectors = encoder.encode(TEXTS)
    assert vectors.dtype == np.float32
    for text, vector in zip(TEXTS, vectors, strict=True):
        with torch.no_grad():
            states = encoder.model(torch.tensor([encoder.tokenizer(text).input_ids[:30]])).last_hidden_state[0]
        alone = states.mean(0) if pooling == "mean" else states[-1]
        np.testing.assert_allclose(vector, alone / alone.norm(), atol=1e-5)
    assert encoder.encode([]).shape == (0, vectors.shape[1])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(OpidError, match=f"cannot load the encoder {tmp_path}"):
        Encoder(str(tmp_path))
