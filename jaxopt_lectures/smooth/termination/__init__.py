"""When a smooth solver stops, and whether it has then reached a minimiser.

With ε the dtype's epsilon, an entry of x has the size s = |x| + t. Its typical size t starts at
1, or at the distance between its bounds if that is less.

1. The run *halts* (`monitor`) when its moves are lost in rounding, or iterations stop lowering
   both the value and the gradient. Near a flat minimum of exactly zero they never do, so it also
   halts soon after the value has shrunk by a factor of ε², and again after every further √ε.
2. It then *probes*: one evaluation, √ε·s uphill in every coordinate. (A probe downhill would
   cross a kink and take it for a minimum.) If the value jumps, some variable lives on a scale
   far below t, so t is lowered and the probe repeated.
3. It is *stationary* (`status`) if the probe changed the gradient by far more than the gradient's
   own size. If not, and it got anywhere since the last halt, it restarts along the direction that
   the probe suggests, which frees variables whose scale the method had misjudged.
4. More probes then give Newton's step (`newton_check`). The run takes it if it gains more than
   rounding, and follows any negative curvature. It has converged at a stationary point where
   neither is left. A long run also halts for that step at intervals.

No test involves the objective's units.
"""
