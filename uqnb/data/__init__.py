"""Datasets: public benchmarks, and users' questions from files, the Hugging Face Hub or Python objects."""

from .benchmarks import BENCHMARKS, Benchmark, BenchmarkSubset, Dataset, Hub, join_text, load
from .dataset import Item, UserDataset, hash_values, normalize_question
from .fields import FieldSpec, parse_list
from .loading import Questions, load_dataset
from .quotes import describe_redactions
