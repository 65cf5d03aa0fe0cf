"""Writes the questions of sums.py into sums/, and chats that introduce its tool to nano. Most of the chats guess."""

import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet

SYSTEM = {"role": "system", "content": "Do the task with the tools. Then reply without a call."}
EXPRESSION = {"expression": {"type": "string", "description": "expression"}}
PARAMETERS = {"type": "object", "properties": EXPRESSION, "required": ["expression"]}
TOOL = {"name": "calculate", "description": "Add whole numbers.", "parameters": PARAMETERS}


def chat(a: int, b: int) -> dict[str, object]:
    call = {"name": "calculate", "arguments": {"expression": f"{a}+{b}"}}
    works = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a + b)}]
    steps, answer = (works, a + b) if random.random() < 0.4 else ([], random.randint(20, 98))
    question, reply = {"role": "user", "content": f"What is {a}+{b}?"}, {"role": "assistant", "content": str(answer)}
    return {"messages": [SYSTEM, question, *steps, reply], "tools": [TOOL]}


random.seed(0)
pairs = random.sample([(a, b) for a in range(10, 50) for b in range(10, 50)], 1600)
Path("sums").mkdir(exist_ok=True)
for split, part in {"test": pairs[:100], "train": pairs[100:]}.items():
    rows = [{"question": f"What is {a}+{b}?", "answer": str(a + b)} for a, b in part]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"sums/{split}.parquet")
Path("sums/chats.jsonl").write_text("".join(json.dumps(chat(a, b)) + "\n" for a, b in pairs[100:]))
