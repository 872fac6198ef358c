"""TFRecord files, read and written without TensorFlow or torch."""

from glassrun.records._feature import Feature
from glassrun.records._records import Records
from glassrun.records._sequential import read_examples, read_records
from glassrun.records._writer import RecordWriter

__all__ = ["Feature", "RecordWriter", "Records", "read_examples", "read_records"]
