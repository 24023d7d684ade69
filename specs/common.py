"""Dims and types that the stock operators share."""

import mirgen as mg

tokens = mg.Dim("tokens")
hidden = mg.Dim("hidden", static=True)
heads = mg.Dim("heads", static=True)
kv_heads = mg.Dim("kv_heads", static=True)
head_dim = mg.Dim("head_dim", static=True, multiple_of=2)

activation = mg.Choice(mg.bf16, mg.f16)
cache_type = mg.Choice(mg.e4m3, mg.bf16, mg.f16)
any_ids = mg.Choice(mg.i32, mg.u32, mg.i64)

FORMATS = (
    mg.nvfp4,
    mg.mxfp4,
    mg.mxfp8,
    mg.fp8_group128,
    mg.fp8_row,
    mg.fp8_block128,
    mg.fp8_tensor,
    mg.int8_row,
)
any_format = mg.Choice(*FORMATS, accepts=mg.Format)
optional_format = mg.Choice(None, *FORMATS, accepts=mg.Format)
any_layout = mg.Choice("linear", "tiled", "column")
