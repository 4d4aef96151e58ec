"""A counting worker, as `pool` starts it: it reads one task, and writes a line for each word."""

import json
import sys

from tokenizers import Tokenizer

from retorta_ml.vocabulary.counting import WordRules, count_words
from retorta_ml.vocabulary.guard import Guard


def main() -> None:
    task = json.load(sys.stdin.buffer)
    tokenizer, rules = Tokenizer.from_str(task["tokenizer"]), WordRules(**task["rules"])
    words = count_words(tokenizer, rules, task["texts"], Guard())  # the parent watches the job's memory
    sys.stdout.writelines(json.dumps([count, *word]) + "\n" for word, count in words.items())
    sys.stdout.flush()


if __name__ == "__main__":
    main()
