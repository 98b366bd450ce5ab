"""The intermediate representation, at two levels: a graph of `arrays`, which says what is computed;
and `statements` on `scalars`, which say where. Both have a `printer` and a `verifier`."""
