"""Function transforms, which take a function and return another, and tools for checking them.

trees.py          nested containers of arrays, which all transforms take and return
transforms.py     `grad`, `value_and_grad` and `gradients`
jacobians.py      `vjp`, `jvp`, `hvp`, `jacobian` and `hessian`
batching.py       `vmap`
checkpointing.py  `checkpoint`
fusion.py         `fused`
inspection.py     `gradcheck` and `to_dot`
"""
