"""What a `GeneticAlgorithm` breeds."""

from jaxopt_lectures.evolution.genomes.bits import Bits
from jaxopt_lectures.evolution.genomes.genome import Genome
from jaxopt_lectures.evolution.genomes.grammar import Grammar
from jaxopt_lectures.evolution.genomes.graph import Graph
from jaxopt_lectures.evolution.genomes.permutation import Permutation
from jaxopt_lectures.evolution.genomes.program import Program
from jaxopt_lectures.evolution.genomes.reals import Reals
from jaxopt_lectures.evolution.genomes.string import String
from jaxopt_lectures.evolution.genomes.tree import Tree

__all__ = [
    "Bits",
    "Genome",
    "Grammar",
    "Graph",
    "Permutation",
    "Program",
    "Reals",
    "String",
    "Tree",
]
