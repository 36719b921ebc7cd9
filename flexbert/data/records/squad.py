from flexbert.data.records.inputs import InputFile
from flexbert.data.records.record import ReadOptions


def is_squad(file: InputFile, options: ReadOptions) -> bool:
    """Return False, since the JSON reader reads SQuAD's files itself."""
    return False
