"""`--reward contains=a,b`: the share of those texts that a response has."""


class Contains:
    def __init__(self, texts):
        self._texts = texts.split(",")

    def __call__(self, record):
        return sum(text in record.final_answer for text in self._texts) / len(self._texts)
