"""Like WinoGrande, this task scores one continuation after two contexts, and logs no gold index."""


def get_gold_index(doc):
    return doc["label"] % 2


def build_contexts(doc):
    answers = [doc["answer"], doc["choices"][doc["label"] - 1]]
    return [f"{doc['question']} {answer}" for answer in (answers[::-1] if get_gold_index(doc) else answers)]
