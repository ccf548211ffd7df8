"""Runs the PTX that nvcc and Triton make of our kernels, on the CPU.

A register is a numpy array over the threads of a few blocks, so an instruction costs a few calls of
numpy however many threads execute it. The host code is the real one, and only its launches are
diverted. This shows neither what ptxas makes of the PTX, nor streams, nor a GPU's rounding.

    parser, formats          the text of a kernel, and the bits of its types
    interpreter, threads     branches and barriers, and the registers
    opcodes/                 what each instruction does
    memory, races            the checks on every load and store
    on_cuda, on_triton       a back end's launches, caught on their way to the driver
    driver, libcuda          the stand-ins that catch them
    calls, cases             a checked call of each op, and the sizes, dtypes and cards that run
"""
