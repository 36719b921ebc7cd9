"""The encoder: embeddings, blocks and a final norm, over one flat stream of documents."""

from functools import partial
from typing import Any, cast

import torch
import torch.fx.experimental._config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flexbert.config.model import FlexBertConfig
from flexbert.errors import UserError
from flexbert.kernels.layers import Embedding
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import rope_table, stream_dtype
from flexbert.kernels.select import Kernels, choose_kernels
from flexbert.model import graphs
from flexbert.model.parts import BLOCKS, Block, Context, Norm


class Embeddings(nn.Module):
    """The sum of a token's embeddings, normalized."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        absolute = config.embedding_layer == "absolute_pos"
        self.tok_embeddings = Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = Embedding(config.max_position_embeddings, width) if absolute else None
        self.token_type_embeddings = Embedding(config.num_token_types, width) if config.num_token_types else None
        self.norm = Norm(config, absent=not config.embed_norm)
        self.drop = nn.Dropout(config.embed_dropout_prob)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing, kernels: Kernels) -> Tensor:
        """Return the token, position and type embeddings' sum, after norm and dropout, as [tokens, hidden size]."""
        x = self.tok_embeddings(input_ids)
        if self.position_embeddings is not None:
            if packing.max_seqlen > (limit := self.position_embeddings.num_embeddings):
                raise UserError(f"A document has {packing.max_seqlen} tokens; max_position_embeddings is {limit}.")
            x = x + self.position_embeddings(packing.position_ids)
        if self.token_type_embeddings is not None:
            types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
            x = x + self.token_type_embeddings(types)
        return self.drop(self.norm(x, None, kernels, dtype=stream_dtype(self.config, kernels.dtype, x.dtype))[1])


class FlexBertModel(nn.Module):
    """The encoder without a head."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.embeddings = Embeddings(config)
        blocks = [BLOCKS[spec.block](config, layer) for layer, spec in enumerate(config.layers)]
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(blocks)})  # nested as upstream's names are
        self.final_norm = Norm(config, absent=not config.final_norm)
        self._kernels: dict[tuple[torch.device, torch.dtype], Kernels] = {}
        self.is_compiled = False
        self._graphs: graphs.Graphs | None = None
        if config.compile_model:
            self.compile_blocks()

    def forward(
        self,
        input_ids: Tensor,
        packing: Packing,
        token_type_ids: Tensor | None = None,
        *,
        rows: Tensor | None = None,
        hidden_states: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the final states of `input_ids`, as [tokens, hidden size], or only those of `rows`.

        A list given as `hidden_states` gets the embeddings' output, and then each block's, for all tokens.
        As in transformers, the last block's is taken after the final norm.
        """
        kernels, packing = self.kernels(), packing.with_spans()
        stream = self.embeddings(input_ids, token_type_ids, packing, kernels)
        early = rows if hidden_states is None and self.can_drop_rows(stream) else None
        if hidden_states is None and self._uses_cuda_graphs(stream):
            early, hidden = None, self._replay(stream, packing, kernels)
        else:
            hidden = self._encode(stream, packing, early, hidden_states)
        return hidden if rows is None or early is not None else hidden.index_select(0, rows)

    def _encode(
        self, stream: Tensor, packing: Packing, rows: Tensor | None = None, hidden_states: list[Tensor] | None = None
    ) -> Tensor:
        """Run the blocks and the final norm on the embeddings `stream`. With `rows`, return only those tokens."""
        kernels, blocks, update = self.kernels(), self.blocks, None
        recompute = self.gradient_checkpointing and self.training
        if hidden_states is not None:
            hidden_states.append(stream)
        for block, table in zip(blocks, self.rope_tables(packing.max_seqlen, stream.device), strict=True):
            run = partial(checkpoint, block, use_reentrant=False) if recompute else block
            stream, update = run(
                stream, update, Context(kernels, packing, table, rows if block is blocks[-1] else None)
            )
            if hidden_states is not None:
                hidden_states.append(stream if update is None else stream + update)
        hidden = self.final_norm(stream, update, kernels)[1]
        if hidden_states is not None:
            hidden_states[-1] = hidden
        return hidden

    def rope_tables(self, length: int, device: torch.device) -> list[Tensor | None]:
        """Return each layer's RoPE table for at least `length` positions, or None for a layer without RoPE."""
        return [
            rope_table(each.rope_dim, each.rope_base, length, device) if each.rope_dim else None
            for each in self.config.layers
        ]

    def can_drop_rows(self, stream: Tensor) -> bool:
        """Return whether the last block may compute only the wanted tokens. Not when training on a CPU with dropout.

        There, skipping tokens would change the dropout masks that a seed gives.
        """
        config = self.config
        draws = config.attn_out_dropout_prob or config.mlp_dropout_prob or config.hidden_act == "rrelu"
        return not (draws and self.training and stream.is_cpu)

    def _uses_cuda_graphs(self, stream: Tensor) -> bool:
        """Return whether this pass is a CUDA graph: in training, with `cuda_graphs`, and few enough tokens."""
        short = stream.device.type in graphs.DEVICES and len(stream) <= graphs.MOST_TOKENS
        return self.config.cuda_graphs and short and self.training and torch.is_grad_enabled()

    def _replay(self, stream: Tensor, packing: Packing, kernels: Kernels) -> Tensor:
        """Run the blocks and the final norm as a CUDA graph, which is captured on first use."""
        if self.is_compiled or self.gradient_checkpointing:
            raise UserError("cuda_graphs cannot be combined with compile_model or gradient_checkpointing.")
        if self._graphs is None:
            encoding = nn.ModuleList([self.encoder, self.final_norm])
            self._graphs = graphs.Graphs(encoding, self._encode, graphs.Recorder(stream.device))
        return self._graphs(stream, packing, [kernels, *self.rope_tables(graphs.MOST_TOKENS, stream.device)])

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.encoder["layers"].children()))

    def set_causal(self, causal: bool) -> None:
        """Turn the causal mask on or off in every block."""
        if causal != self.config.causal_mask:
            self.config, self._graphs = self.config.replace(causal_mask=causal), None
            for block in self.blocks:
                block.attn.causal = causal

    def kernels(self) -> Kernels:
        """Return the implementations for the present device and precision, chosen and checked on first use."""
        weight = self.embeddings.tok_embeddings.weight
        kind = weight.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        key = (weight.device, torch.get_autocast_dtype(kind) if autocast else weight.dtype)
        if key not in self._kernels:
            self._kernels[key] = choose_kernels(self.config, *key)
        return self._kernels[key]

    def use_kernels(self, kernels: Kernels, device: torch.device) -> None:
        """Use these autotuned kernels on `device`, whenever the precision is theirs."""
        self._kernels[torch.empty(0, device=device).device, kernels.dtype] = kernels

    def compile_blocks(self, **options: Any) -> None:
        """Compile each block. Those of one kind share a graph, for any number of tokens and documents."""
        # Duck sizing would tie together any two sizes that happen to be equal in the first batch.
        torch.fx.experimental._config.use_duck_shape = False
        torch._dynamo.config.optimize_ddp = False  # gradients already overlap from block to block
        # The first, local, global and last blocks, in training and not. Past the limit, torch stops compiling.
        torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)
        self.is_compiled = True
        for block in self.blocks:
            block.compile(**{"dynamic": True, **options})

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle or copy, without the chosen kernels, CUDA graphs and compilation."""
        return {**super().__getstate__(), "_kernels": {}, "_graphs": None, "is_compiled": False}


def encoders_in(model: nn.Module) -> list[FlexBertModel]:
    """Return a model's own encoder, and then any that its task has added, such as a generator."""
    return [module for module in model.modules() if isinstance(module, FlexBertModel)]
