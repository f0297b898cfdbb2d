"""Answers each line of a text file with a language model, and writes the answers as JSON lines.

    python examples/offline_batch.py questions.txt answers.jsonl --model Qwen/Qwen3-8B

No server has to be running. The file may have any size, since only the questions under way are in memory.
"""

import argparse
import json
from itertools import tee

from omni_backend import Omni


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers each line of a text file.")
    parser.add_argument("questions", help="a text file with one question a line")
    parser.add_argument("answers", help="the JSON lines file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    with (
        open(args.questions, encoding="utf-8-sig") as lines,
        Omni(model=args.model) as omni,
        open(args.answers, "w", encoding="utf-8") as answers,
    ):
        # The results come in the order of the questions, so a second copy of the iterator pairs them up.
        questions, to_ask = tee(line.strip() for line in lines if line.strip())
        chats = ([{"role": "user", "content": question}] for question in to_ask)
        results = omni.map("text", chats, max_tokens=args.max_tokens, temperature=0)
        for question, result in zip(questions, results, strict=True):
            if result.error:
                record = {"question": question, "error": str(result.error)}
            else:
                record = {"question": question, "answer": result.text}
            print(json.dumps(record, ensure_ascii=False), file=answers)


if __name__ == "__main__":
    main()
