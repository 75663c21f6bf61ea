"""`jit`: record a function's array work once, and replay it on fixed buffers.

jit.py        when to replay, when to record, and when to call the function plainly
recording.py  one recorded call: the state that it assumed, its program, and its effects
reach.py      the state that a function captures, so that a change is noticed
slots.py      the places that hold such state, and reading them quickly
tripwires.py  finding out whether the function reads a value at all
forms.py      arguments, results and changing state, as a fixed form and its varying leaves
traced.py     the stand-in array that writes each NumPy call on a tape
numbers.py    the stand-in for a Python number that changes from call to call
program.py    what is on the tape
passes.py     making the program shorter
kernels.py    on the GPU, merging calls into few kernels: stages.py groups them, and
              cuda_source.py writes their code
capture.py    on the GPU, launching a run of those kernels as one CUDA graph
binding.py    giving each value its memory, and each call its arrays
"""
