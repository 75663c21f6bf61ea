"""`jit`: record a function's NumPy calls once, and replay them on preallocated memory.

To record, the function runs on *tracers*: objects that compute like the arrays that they wrap, and
write each call on a *tape*. That gives a *program*, a flat list of calls on *strided views* into
*buffers*. A replay runs the program and skips the function's Python code, the autodiff engine
included. It is valid while the arguments have the same *tree structure* (nesting, shapes and
dtypes) and the function's *captured state* (closure, globals and the objects in them) is unchanged.
A *plain* call is an ordinary call of the function, which is always the fallback.

  jit.py          decides whether to replay, to record, or to call the function plainly
  recording.py    one recorded call: its assumptions, its program and its side effects
  structures.py   flattens arguments and results into leaves and a tree structure
  captured.py     finds the captured state, so that a change in it is noticed
  slots.py        reads and restores that state; tripwires show which of it is used
  code.py         inspects Python code: which names it uses, and whether it has side effects
  traced.py       the tracer for arrays, and the tape
  numbers.py      the tracer for a Python number that changes from call to call
  calls.py        facts about NumPy's functions that the tape needs
  program.py      buffers, views and calls, and the passes that remove needless calls
  binding.py      assigns memory to the temporaries, and makes each call ready to run
  kernels.py      on the GPU, fuses calls into a few kernels, and those into CUDA graphs
  cuda_source.py  generates the kernels' CUDA C++
"""
