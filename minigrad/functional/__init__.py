"""Functions of functions: `grad` and its kin, `checkpoint`, `fused` and `gradcheck`."""
