"""Any cell as a fused layer.

    op           checks a call, and chooses between the kernels and the loop
    recording    watches the first step, and lists what it computes from its inputs and state
    recorder     the dispatch mode that does the listing, as the nodes of `graph`
    substitutes  hands it plain operators for those that torch fuses on a GPU
    snapshot     notices what a step changes in Python
    separation   which operators keep sequences apart
    hoisting     lets torch compute what does not depend on the state, for all tokens at once
    lowering     turns the rest into a program of iterqa_kernels.scan, by the tables in `rules`
    autograd     takes programs through the gate to a back end, forward and backward

Every call does all of this anew, so nothing that a user changes can be out of date.
"""
