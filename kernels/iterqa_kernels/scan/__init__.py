"""Programs: one step of any cell, in a form that a back end can run for every token.

    values      what a program is made of
    operations  the table: each operation's shapes, gradient and line of Triton
    gradient    the backward program, which is a program like any other
    plan        a program as instructions on buffers
    passes      allocates those buffers, and runs either pass on a back end

So `<back end>.scan` has one function in place of `forward` and `backward`: `run(tokens, jobs)`.
"""
