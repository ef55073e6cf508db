import jax
import pytest

from jaxsoftmax._ops.linear_cross_entropy import chunks


@pytest.fixture
def limit_chunk_size(monkeypatch):
    """Returns a function that makes small problems take several chunks."""
    split_tokens, chunk_counts = chunks._split_tokens, []

    def set_limit(max_size):
        def split_with_limit(params, token_count, token_bytes, _):
            params = params.replace(chunk_bytes=max_size * token_bytes)
            size, count = split_tokens(params, token_count, token_bytes, 0)
            chunk_counts.append(count)
            return size, count

        monkeypatch.setattr(chunks, "_split_tokens", split_with_limit)
        jax.clear_caches()

    yield set_limit
    jax.clear_caches()
    assert any(count != 1 for count in chunk_counts), "no call took several chunks"
