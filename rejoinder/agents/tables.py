"""Which weights are lookup tables. An optimiser must not treat those as the matrices of linear maps."""

from torch import nn

from rejoinder.agents.recurrent.embedding import Embedding


def lookup_tables(network: nn.Module) -> set[nn.Parameter]:
    tables = (
        part for part in network.modules() if isinstance(part, Embedding | nn.Embedding | nn.EmbeddingBag)
    )
    return {weight for table in tables for weight in table.parameters()}
