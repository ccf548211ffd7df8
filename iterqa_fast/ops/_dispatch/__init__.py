"""What the ops share: argument checks, the choice of a back end, the gate, and autograd."""
