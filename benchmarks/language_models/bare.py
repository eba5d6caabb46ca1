"""Makes the calls that `llm` makes on a quantized bundle, in plain loops that check nothing.

Each part runs in the Python that has its packages: bare.py source|graph|engine PLAN.json PATH
"""

import json
import sys
from typing import Any


def source(plan: dict[str, Any], folder: str) -> None:
    torch, transformers = __import__("torch"), __import__("transformers")
    transformers.AutoTokenizer.from_pretrained(folder)(plan["text"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for tokens, calls in plan["sequences"]:
        steps = torch.tensor([start for key, start, _ in calls if key == "decode"])
        with torch.no_grad():
            model(input_ids=torch.tensor([tokens]), logits_to_keep=steps, use_cache=False)


def graph(plan: dict[str, Any], path: str) -> None:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path)
    runners = {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}
    shapes = {
        key: {name: each["shape"] for name, each in run.get_input_details().items()} for key, run in runners.items()
    }
    for tokens, calls in plan["sequences"]:
        cache = {name: np.zeros(shape, "f") for name, shape in shapes["decode"].items() if "cache" in name}
        for key, start, count in calls:
            length, slots = shapes[key]["mask"][-2:]
            ids, positions = np.zeros((1, length), np.int32), np.arange(start, start + length, dtype=np.int32)
            ids[0, :count] = tokens[start : start + count]
            mask = np.where(np.arange(slots) <= positions[:, None], 0, -1e30).astype("f")[None, None]
            cache = runners[key](tokens=ids, input_pos=positions, mask=mask, **cache)
            cache.pop("logits", None)


def engine(plan: dict[str, Any], path: str) -> None:
    api = __import__("litert_lm")
    loaded = api.Engine(path, backend=api.Backend.CPU(thread_count=1), cache_dir=":nocache")
    for question in plan["text"].splitlines()[:2]:
        with loaded.create_conversation(sampler_config=api.SamplerConfig(top_k=1), max_output_tokens=24) as chat:
            chat.send_message(question)


if __name__ == "__main__":
    with open(sys.argv[2]) as file:
        {"source": source, "graph": graph, "engine": engine}[sys.argv[1]](json.load(file), sys.argv[3])
