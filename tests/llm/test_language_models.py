"""`llm` and `convert` on a tiny random model, with the real exporter, LiteRT and LiteRT-LM.

Loading PyTorch and exporting take most of the time. So these tests are in one file, and most share one checkpoint.
"""

import json
import re
import shlex
import shutil
import zlib
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.language_models import planting
from tflite_testing._core.errors import RequestError
from tflite_testing._core.findings import Fact
from tflite_testing._llm import conversion
from tflite_testing._llm.chat_settings import engine_template
from tflite_testing._llm.checkpoint import Checkpoint
from tflite_testing._llm.checks.chat import engine_python
from tflite_testing._llm.checks.engine import LiteRtLm
from tflite_testing._llm.checks.language_test import LanguageTest
from tflite_testing._llm.checks.subject import FileResult
from tflite_testing._llm.checks.text import read_text
from tflite_testing._llm.options import ExportOptions, LanguageModelOptions, QualityOptions, parse_recipe
from tflite_testing._options.table import SourceOptions
from tflite_testing._report.wording import describe
from tflite_testing._tflite.bundle import DECODER, Bundle
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.packing import table
from tflite_testing._workers.child import WorkerObject
from tflite_testing._workers.worker import Worker

WRITER = Path(__file__).parents[1] / "tiny_checkpoint.py"
RECIPES = {"int8": "dynamic_wi8_afp32", "int4": "dynamic_wi4b64_afp32"}


@dataclass
class Tested:
    __test__ = False
    result: FileResult

    @property
    def text(self):
        return "\n".join(describe(finding.fact) for finding in self.result.findings)

    def facts(self):
        statements = [finding.fact for finding in self.result.findings]
        return {fact.name: fact for top in statements if isinstance(top, Fact) for fact in top.walk()}


class Tiny:
    """A checkpoint with its conversions."""

    def __init__(self, checkpoint, folder):
        self.checkpoint, self.folder, self.files, self.notes = checkpoint, folder, {}, {}

    def convert(self):
        self.files["float"] = conversion.export(self.checkpoint, ExportOptions((8, 16), 128), self.folder)
        for name, recipe in RECIPES.items():
            self.files[name] = self.quantized(recipe, self.files["float"])
        return self

    def quantized(self, recipe, source):
        path = self.folder / f"{source.stem}_{recipe}.litertlm"
        self.notes[recipe] = conversion.write_converted(source, parse_recipe(recipe), path)
        return path

    def check(self, path, **options):
        options = LanguageModelOptions(quality=QualityOptions(steps=24), **options)
        LanguageTest(self.checkpoint, options, read_text(None), self.folder, False).check(
            result := FileResult("tiny"), path, None
        )
        return Tested(result)

    def planted(self, edit, name):
        return planting.plant(edit, self.files[name], self.folder / "planted.litertlm")

    def with_settings(self, name="int8", **changes):
        return planting.with_settings(self.checkpoint, self.files[name], self.folder / "settings.litertlm", **changes)


@pytest.fixture(scope="module")
def write_checkpoint(torch_worker, tmp_path_factory):
    def write(*arguments):
        folder = tmp_path_factory.mktemp("llm") / "modèle à tester"
        code = f"import runpy; runpy.run_path({str(WRITER)!r})['write'](*{[str(folder), *arguments]!r})"
        torch_worker.call(exec, code, {})
        return folder

    return write


@pytest.fixture(scope="module")
def tiny(write_checkpoint):
    folder = write_checkpoint()
    with Checkpoint(SourceOptions(folder)) as checkpoint:
        yield Tiny(checkpoint, folder.parent).convert()


@pytest.fixture
def llm(cli, tiny):
    return lambda *flags: cli("llm", f"--model={tiny.checkpoint.folder}", "--steps=24", *flags)


# The graph


@pytest.mark.parametrize("name", ["float", "int8", "int4"])
def test_a_correct_bundle_passes_every_check(tiny, name):
    tested = tiny.check(tiny.files[name])
    assert not tested.text and not tested.result.notes
    checks = {check.name: check for check in tested.result.checks}
    audit = set() if name == "float" else {"weights_are_right", "kernels_are_right"}
    assert checks.keys() == {"logits_are_right", "bundle_works", "answers_are_right"} | audit
    assert set(checks["logits_are_right"]["signatures"]) == {"decode", "prefill_8", "prefill_16"}
    assert checks["logits_are_right"]["positions"] == 128
    low, high = {"float": (0, 1e-9), "int8": (1e-5, 2e-3), "int4": (2e-3, 0.2)}[name]
    assert low <= tested.result.quality.kl < high


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["weight_only_wi8_afp32", "dynamic_wi4c_hr_afp32"])
def test_other_kinds_of_quantization_are_audited(tiny, recipe):
    tested = tiny.check(tiny.quantized(recipe, tiny.files["float"]))
    assert not tested.text and tested.result.checks[0]["count"] == 16


def test_a_width_that_fits_no_block_gets_smaller_blocks_or_eight_bits(tiny):
    model = Flatbuffer.read(tiny.files["int4"])
    ops = [op for op in model.all_ops() if op.code.name == "FULLY_CONNECTED"]
    weights = {(tensor.shape[1], tensor.dtype) for op in ops for tensor in model.tensors_of(op, op.inputs[1:2])}
    assert weights == {(64, "int4"), (96, "int4"), (80, "int8")}
    assert tiny.notes[RECIPES["int4"]] == [
        "Blocks of 64 weights are not used in 2 layers, which got one scale for each channel instead.",
        "Blocks of 64 weights are not used in 2 layers, which got blocks of 32 instead.",
    ]


# The rotary embedding is relative, so a shift of every position shows only after a prefill, which has no shift.
SYMPTOMS = {
    "weight": ("module_is_wrong", 0),
    "rotary base": ("wrong_rotation", 1),
    "position": ("wrong_rotation", 8),
    "mask": ("wrong_attention", 0),
    "swapped caches": ("swapped_caches", 1),
}


@pytest.mark.parametrize("name", ["float", "int8"])
@pytest.mark.parametrize("bug", planting.GRAPH_BUGS)
def test_a_planted_bug_is_caught_at_its_layer(tiny, bug, name):
    (edit, layer), (cause, first_wrong_step) = planting.GRAPH_BUGS[bug], SYMPTOMS[bug]
    tested = tiny.check(tiny.planted(edit, name))
    facts = tested.facts()
    assert len(tested.result.findings) == 1, tested.text
    if (bug, name) == ("weight", "int8"):
        assert facts["source_layer"]["layer"] == layer and "wrong_constant" in facts
        return
    assert facts["first_wrong_module"]["module"] == layer, tested.text
    assert cause in facts, tested.text
    assert facts["at_position"]["position"] == first_wrong_step


def test_a_wrong_scale_of_int4_blocks_is_caught(tiny):
    facts = tiny.check(tiny.planted(planting.scaled_weight(".0.self_attn.k_proj"), "int4")).facts()
    assert facts["source_layer"]["layer"] == "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize(
    ("edit", "cause", "figures"),
    [
        (planting.changed_input("prefill_16", "mask", "MUL", 0), "wrong_cache_entry", {"signature": "prefill_16"}),
        (planting.changed_input("decode", "input_pos", "ADD", 1), "cache_not_written", {"cache": "kv_cache_v_0"}),
        (planting.swapped_caches("inputs"), "wrong_cache_entry", {"cache": "kv_cache_k_0"}),
    ],
    ids=["mask of one prefill", "position in the cache", "swapped inputs"],
)
def test_a_bug_in_the_cache_names_the_cache_and_its_writer(tiny, edit, cause, figures):
    tested = tiny.check(tiny.planted(edit, "float"))
    assert figures.items() <= tested.facts()[cause].figures.items(), tested.text


def test_a_bug_that_needs_a_full_cache_is_caught(tiny):
    facts = tiny.check(tiny.planted(planting.changed_input("decode", "input_pos", "MINIMUM", 126), "int8")).facts()
    assert facts["wrong_logits"]["wrong"] == 1 and facts["at_position"]["position"] == 127


def test_infinite_logits_fail_without_the_audit(tiny):
    tested = tiny.check(tiny.planted(planting.changed_input("decode", "mask", "ADD", np.nan), "int8"), audit=False)
    assert "nonfinite_logits" in tested.facts() and tested.result.notes == [Fact("graph_not_audited")]


def ignored_zero_points(model, tables):
    """Gives the embeddings of decode zero points, of which the kernel looks only at the first."""
    op = [op for op in model.all_ops() if op.code.name == "EMBEDDING_LOOKUP"][-1]
    quantization = tables.subgraphs[op.subgraph].tensors[op.inputs[1]].quantization
    quantization.zeroPoint = np.where(np.arange(len(quantization.zeroPoint)), 20, 0)


def test_a_kernel_that_misreads_its_weights_is_caught(tiny):
    tested = tiny.check(tiny.planted(ignored_zero_points, "int8"))
    assert "wrong_kernel" in tested.facts() and "On decode at position 8" in tested.text, tested.text


def folded_norm(model, tables):
    """Moves a factor of 2 from the last norm into the weights after it, as a converter may."""
    *_, norm, head = (op for op in model.ops(model.entries["decode"].subgraph) if op.code.name != "RESHAPE")
    for op, factor in ((norm, 0.5), (head, 2)):
        (tensor,) = (
            model.constants(op.subgraph)[index] for index in op.inputs if index in model.constants(op.subgraph)
        )
        tables.buffers[tensor.buffer] = table("Buffer", data=(model.data(tensor.buffer).view("f") * factor).view("B"))


def test_weights_that_the_converter_changed_are_audited_against_the_float_file(tiny):
    folded = tiny.planted(folded_norm, "float")
    quantized = tiny.quantized(RECIPES["int8"], folded)
    assert not tiny.check(quantized, reference_tflite_model=folded).text
    assert "wrong_constant" in tiny.check(tiny.files["int8"], reference_tflite_model=folded).facts()


@pytest.mark.slow
def test_two_bugs_at_once_are_settled_by_a_new_conversion(tiny):
    def edit(model, tables):
        planting.other_rotary_base(model, tables)
        planting.GRAPH_BUGS["weight"][0](model, tables)

    assert "wrong_constant" in tiny.check(tiny.planted(edit, "int8")).facts()


@pytest.mark.parametrize("name", ["float", "int8"])
def test_a_file_from_another_checkpoint_is_called_that(tiny, name):
    def retrain(model, tables):
        random = np.random.default_rng(0)
        for tensor in (
            tensor for tensor in model.all_tensors() if len(tensor.shape) == 2 and tensor.stored_size > 1000
        ):
            if len(data := model.data(tensor.buffer)):
                tables.buffers[tensor.buffer].data = random.permutation(data.view(tensor.dtype)).view("B")

    facts = tiny.check(tiny.planted(retrain, name)).facts()
    assert facts.keys() == {"other_checkpoint"} and facts["other_checkpoint"]["own"] == 0


def test_a_file_with_another_vocabulary_is_called_that(tiny, monkeypatch):
    monkeypatch.setattr(tiny.checkpoint, "facts", replace(tiny.checkpoint.facts, vocabulary=32_000))
    assert list(tiny.check(tiny.files["float"]).facts()) == ["other_vocabulary"]


# The bundle


@pytest.mark.parametrize(
    ("name", "changes", "fact"),
    [
        ("float", {"stops": [3]}, "missing_stop_token"),
        ("int8", {"stops": [3]}, "missing_stop_token"),
        ("float", {"stops": [2, 17]}, "stops_at_text"),
        ("float", {"start": 1}, "extra_start_token"),
        ("float", {"template": "{% for m in messages %}{{ m.content[0].text }}{% endfor %}"}, "wrong_prompt"),
    ],
)
def test_wrong_settings_are_caught_and_repaired(tiny, name, changes, fact):
    tested = tiny.check(tiny.with_settings(name, **changes))
    assert list(tested.facts()) == [fact] and tested.result.workaround


def test_a_base_model_needs_its_start_token(tiny, monkeypatch):
    monkeypatch.setattr(tiny.checkpoint, "facts", replace(tiny.checkpoint.facts, chat_template=None, start_token=1))
    tested = tiny.check(tiny.with_settings("float", start=None))
    assert list(tested.facts()) == ["missing_start_token"] and tested.result.workaround


def test_another_tokenizer_is_caught_and_gets_no_workaround(tiny):
    whole = Bundle(tiny.files["float"])
    (section,) = (section for section in whole.sections if section.kind == 6)
    tokenizer = json.loads(zlib.decompress(whole.read(section)[8:])) | {"normalizer": {"type": "Lowercase"}}
    content = json.dumps(tokenizer).encode()
    whole.write(
        path := tiny.folder / "lower.litertlm", {section: len(content).to_bytes(8, "little") + zlib.compress(content)}
    )
    tested = tiny.check(path)
    assert tested.facts()["wrong_tokenizer"]["text"] == "Hello, world!" and not tested.result.workaround


def test_an_engine_that_answers_otherwise_than_the_graph_is_caught(tiny):
    whole = Bundle(tiny.files["float"])
    ids = bytes(range(4, 128)) + b"".join(bytes([token & 127 | 128, token >> 7]) for token in range(128, 256))
    token_ids = b"\x0a" + bytes([len(ids) & 127 | 128, len(ids) >> 7]) + ids
    suppressed = b"\x4a" + bytes([len(token_ids) & 127 | 128, len(token_ids) >> 7]) + token_ids  # Field 9.
    whole.write(
        path := tiny.folder / "muted.litertlm", {whole.settings: bytes(whole.read(whole.settings)) + suppressed}
    )
    assert list(tiny.check(path).facts()) == ["wrong_answer"]


def test_the_checkpoints_own_template_cannot_chat_and_the_printed_command_repairs_it(
    tiny, cli, llm, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XML_OUTPUT_FILE", "test.xml")
    broken = tiny.with_settings(template=tiny.checkpoint.facts.chat_template, start=1)  # As litert-torch writes it.
    outcome = llm(f"--tflite_model={broken}", "--report_dir=.")
    assert outcome.status == 1 and "FAIL (run): LiteRT-LM could not apply the chat template" in outcome.out
    assert ElementTree.parse("test.xml").getroot().get("failures") == "1"
    report = json.loads(Path("llm.json").read_text())
    assert (report["version"], report["verdict"], report["models"][0]["findings"][0]["kind"]) == (1, "fail", "run")
    assert re.search(r"\*\*fail\*\* .* run: LiteRT-LM could not apply the chat template", cli("summary", ".").out)
    assert cli(*shlex.split(report["models"][0]["workaround"].splitlines()[-1])[1:]).status == 0
    assert Path("repaired.litertlm").read_bytes() == tiny.files["int8"].read_bytes()


@pytest.mark.parametrize("has_start_token", [False, True])
def test_a_template_with_pythons_methods_gives_the_sources_prompt_in_the_engine(tiny, has_start_token):
    template = (
        "{{ bos_token }}{% for m in messages %}\n  {{ m.get('role').strip() }}/{{ m.role.upper() + ':' }}"
        "{% if m.get('name') is none %}{% generation %}{{ m.get('content', 'a').strip() }}{% endgeneration %}"
        "{% endif %}{{ m.get('tool', '-') + eos_token }}\n{% endfor %} \n"
    )
    messages = [{"role": "system", "content": " Be kind. "}, {"role": "user", "content": "Hi"}]
    expected = tiny.checkpoint.call("render", messages, chat_template=template)
    path = tiny.with_settings(
        template=engine_template(template, tiny.checkpoint.facts.token_variables, has_start_token)
    )
    with Worker(python=engine_python(())) as worker:
        actual = worker.call(methodcaller("render", messages), WorkerObject(LiteRtLm, (path,)))
    assert "<|start|>" * has_start_token + actual == expected and "user/USER:Hi-<|end|>" in expected


def test_a_bundle_records_no_time_and_no_random_id(tiny):
    header = tiny.files["float"].read_bytes()[:4096]
    assert b"00000000-0000-0000-0000-000000000000" in header and b"1970-01-01T00:00:00" in header


# The commands


def test_recipes_are_compared_in_one_table_and_recorded_as_a_baseline(tiny, llm, tmp_path):
    text, baseline = tmp_path / "prompts.txt", tmp_path / "baseline.json"
    text.write_bytes("\ufeffWhat is a café?\r\n".encode())
    graph = tmp_path / "float.tflite"
    conversion.write_converted(tiny.files["float"], None, graph)
    flags = [f"--tflite_model={graph}", f"--text={text}", f"--baseline={baseline}"]
    outcome = llm(*flags, f"--quantization_recipe=Float, {RECIPES['int4']}", "--update_baseline")
    assert outcome.status == 0 and "too short" in outcome.out and "no tokenizer" in outcome.out, outcome.text
    rows = outcome.out.partition("On 24 tokens")[2].splitlines()[1:3]
    assert [row.split()[0] for row in rows] == ["float", RECIPES["int4"]] and "100.0%" in rows[0]

    stored = json.loads(baseline.read_text())
    stored["models"][RECIPES["int4"]]["kl"] /= 2
    baseline.write_text(json.dumps(stored))
    outcome = llm(*flags, f"--quantization_recipe=float,{RECIPES['int4']}", "--max_kl=1e-4")
    assert outcome.status == 1 and f"FAIL: {RECIPES['int4']} (1 of 2)" in outcome.out
    assert "the baseline has" in outcome.out and "change max_kl" in outcome.out


def test_analyze_and_contract_open_a_bundle(tiny, cli):
    bundle = tiny.files["int8"]
    assert "prefill_16" in cli("analyze", bundle).out
    size = bundle.stat().st_size
    assert cli("contract", bundle, f"--max_size_bytes={size}", "--min_delegated_fraction=0.5").status == 0
    assert cli("contract", bundle, f"--max_size_bytes={size - 1}").status == 1
    assert cli("contract", bundle, "--denied_ops=SOFTMAX").status == 1


@pytest.mark.parametrize("length", [8, 30, 100, 20_000, -1])
def test_a_truncated_bundle_is_refused(tiny, cli, tmp_path, length):
    (path := tmp_path / "cut.litertlm").write_bytes(tiny.files["int8"].read_bytes()[:length])
    outcome = cli("analyze", path)
    assert outcome.status == 2 and "truncated or corrupt .litertlm" in outcome.err


def test_a_bundle_with_a_damaged_header_opens_or_is_refused(tiny, tmp_path):
    content, random, refused = tiny.files["int8"].read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[random.integers(8, 600)] = random.integers(256)
        (path := tmp_path / "damaged.litertlm").write_bytes(damaged)
        try:
            Bundle(path).model(DECODER)
        except RequestError:
            refused += 1
    assert 0 < refused < 200


def test_plain_diff_passes_a_rollout_whose_cache_is_partly_constant_and_still_fails_a_bug(tiny, cli, tmp_path):
    conversion.write_converted(tiny.files["float"], None, source := tmp_path / "float.tflite")
    steps = np.arange(6, dtype=np.int32)
    mask = np.where(np.arange(128) <= steps[:, None], 0, -1e30).astype("f").reshape(6, 1, 1, 1, 128)
    np.savez(
        data := tmp_path / "steps.npz", tokens=(steps * 37 + 9).reshape(6, 1, 1), input_pos=steps[:, None], mask=mask
    )
    caches = [f"kv_cache_{kind}_{layer}" for kind in "kv" for layer in range(2)]
    flags = [f"--model={source}", "--signatures=decode", f"--input_data={data}", "--steps=6", "--delegate=xnnpack"]
    flags += ["--nodiagnose", *(f"--feedback={name}={name}" for name in caches)]
    outcome = cli("diff", f"--tflite_model={tiny.files['int8']}", *flags)
    assert outcome.status == 0 and "inconclusive" not in outcome.out, outcome.text
    assert cli("diff", f"--tflite_model={tiny.planted(planting.other_rotary_base, 'int8')}", *flags).status == 1


def test_plain_diff_leaves_noise_on_a_random_cache_to_the_audit(tiny, cli, tmp_path):
    conversion.write_converted(tiny.files["float"], None, source := tmp_path / "float.tflite")
    tiny.files["noisy"] = tiny.quantized("dynamic_wi4_afp32", tiny.files["float"])
    flags = [f"--model={source}", "--signatures=decode", "--num_runs=5", "--delegate=xnnpack", "--nodiagnose"]
    outcome = cli("diff", f"--tflite_model={tiny.files['noisy']}", *flags)
    assert outcome.status == 0 and "on a random cache" in outcome.out, outcome.text
    assert cli("diff", f"--tflite_model={tiny.planted(planting.other_rotary_base, 'noisy')}", *flags).status == 1


# Checkpoints and requests that cannot work


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "There is no folder"),
        (remove("*"), "If the model is gated"),
        (remove("*.safetensors"), "has no weights"),
        (remove("tokenizer*"), "has no tokenizer"),
        (lambda folder: (folder / "config.json").write_text("Access to this model is restricted."), "hf auth login"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com"),
            "git lfs pull",
        ),
    ],
)
def test_an_incomplete_checkpoint_is_refused(tiny, cli, tmp_path, damage, message):
    damage(folder := shutil.copytree(tiny.checkpoint.folder, tmp_path / "copy"))
    outcome = cli("llm", f"--model={folder}")
    assert outcome.status == 2 and message in outcome.err, outcome.text


def with_config(tiny, tmp_path, **changes):
    folder = shutil.copytree(tiny.checkpoint.folder, tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.slow
def test_missing_weights_are_not_filled_with_random_ones(tiny, cli, tmp_path):
    folder = with_config(tiny, tmp_path, num_hidden_layers=3)
    outcome = cli("convert", f"--model={folder}", f"--output_file={tmp_path / 'model.tflite'}")
    assert outcome.status == 2 and "lacks weights" in outcome.err and not (tmp_path / "model.tflite").exists()


def test_code_in_a_checkpoint_runs_only_if_allowed(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder, marker = with_config(tiny, tmp_path, model_type="own", auto_map=classes), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    flags = [f"--model={folder}", f"--tflite_model={tiny.files['float']}", "--steps=8"]
    outcome = cli("llm", *flags)
    assert outcome.status == 2 and "--allow_unsafe_torch" in outcome.err and not marker.exists()
    outcome = cli("llm", *flags, "--allow_unsafe_torch")
    assert outcome.status == 0 and marker.exists(), outcome.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantization_recipe=static_wi8_ai8"], "needs a calibration"),
        (["--update_baseline"], "needs the file to write"),
        (["--baseline=missing.json"], "does not exist"),
        (["--tflite_model=tests/inspect/samples/small_conv.tflite"], "is not a language model"),
        (["--tflite_model=a.litertlm", "--cache_length=64"], "are for a conversion"),
        (["--text=tests/inspect/samples/small_conv.tflite"], "not in UTF-8"),
    ],
)
def test_a_wrong_request_is_refused_before_any_slow_step(llm, monkeypatch, flags, message):
    monkeypatch.chdir(WRITER.parents[1])
    outcome = llm(*flags)
    assert outcome.status == 2 and message in outcome.err and not outcome.out


# Other architectures and options of the exporter


@pytest.mark.slow
def test_an_architecture_that_the_exporter_lacks_is_a_finding(cli, write_checkpoint):
    outcome = cli("llm", f"--model={write_checkpoint('gpt2')}", "--cache_length=64")
    assert outcome.status == 1 and "FAIL (convert): litert-torch cannot export this gpt2 model" in outcome.out, (
        outcome.text
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3", {"externalize_embedder": True, "cache_length": 128}),
        ("llama", {"apply_gpu_composites": True, "enable_gpu_dynamic_cache": False, "cache_length": 128}),
    ],
)
def test_the_exporters_own_bundle_gets_a_workaround(write_checkpoint, torch_worker, tmp_path, kind, options):
    folder = write_checkpoint(kind)
    export = "from tflite_testing._frameworks.torch.language_model import _import_exporter as exporter\n"
    export += f"exporter()({str(folder)!r}, {str(tmp_path)!r}, prefill_lengths=[16], **{options!r})"
    torch_worker.call(exec, export, {})
    torch_worker.close()  # The exporter patches transformers.
    with Checkpoint(SourceOptions(folder)) as checkpoint:
        tested = Tiny(checkpoint, tmp_path).check(tmp_path / "model.litertlm")
    checks = [check.name for check in tested.result.checks]
    assert checks == ["weights_are_right", "logits_are_right", "kernels_are_right"], tested.text
    assert tested.result.workaround, tested.text
