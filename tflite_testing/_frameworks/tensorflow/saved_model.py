"""Loads a TensorFlow 1 or TensorFlow 2 SavedModel as a source."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from tflite_testing._core.converter_log import SCRATCH_PREFIX
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec
from tflite_testing._frameworks import selection
from tflite_testing._frameworks.tensorflow import graph_walk
from tflite_testing._frameworks.tensorflow.loaded import LoadedSource
from tflite_testing._frameworks.tensorflow.private import graphs
from tflite_testing._frameworks.tensorflow.private.private import tf
from tflite_testing._frameworks.tensorflow.source import Endpoint, Setup
from tflite_testing._options.parsing import split_list
from tflite_testing._options.table import SourceOptions

INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


class SavedModelSource(LoadedSource):
    """The selected signatures of one MetaGraph. Unlike a GraphDef, it cannot be cut at an intermediate tensor."""

    is_saved_model = True

    def __init__(self, folder: Path, options: SourceOptions) -> None:
        # TensorFlow reads a checkpoint's path as a glob, so link the files into a folder with a safe name.
        self._scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX)
        self.folder = Path(self._scratch.name)
        for part in ("variables", "assets"):
            if (folder / part).exists():
                (self.folder / part).symlink_to(os.path.abspath(folder / part))
        self._proto = _parse(folder, self.folder / "given")
        self.meta_graph = _select_meta_graph(self._proto, options.saved_model_tag_set)
        definitions = self.meta_graph.signature_def
        signatures = {key: _signature(key, definitions[key]) for key in _selected_keys(self.meta_graph, options)}
        endpoints = {
            key: Endpoint(
                signature,
                {name: definitions[key].inputs[name].name for name in signature.inputs},
                {name: definitions[key].outputs[name].name for name in signature.outputs},
            )
            for key, signature in selection.narrow(_with_keras_names(signatures, options.keras_names), options).items()
        }
        super().__init__(self.meta_graph.graph_def, endpoints, self._setup(folder), options)
        self._require_saved_variables(options)

    def write_saved_model(self) -> tuple[Path, list[str]]:
        proto = type(self._proto)(saved_model_schema_version=1, meta_graphs=[self.meta_graph])
        meta_graph = proto.meta_graphs[0]
        nodes = {node.name: node for node in meta_graph.graph_def.node}
        for key, endpoint in self.endpoints.items():
            definition = meta_graph.signature_def[key]
            for name in set(definition.outputs) - set(endpoint.outputs):
                del definition.outputs[name]
            for name, spec in endpoint.signature.inputs.items():
                info = definition.inputs[name]
                if spec.shape != _shape(info):
                    _set_shape(info, nodes[graph_walk.node_name(info.name)], spec)
        (self.folder / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))
        return self.folder, list(meta_graph.meta_info_def.tags)

    def _require_saved_variables(self, options: SourceOptions) -> None:
        """Raises ModelError if a signature reads a variable that the checkpoint does not restore."""

        def variables(nodes: list[Any]) -> set[bytes]:
            return {node.attr["shared_name"].s for node in nodes if node.op == "VarHandleOp"}

        read = variables([node for key in self.endpoints for node in self.nodes(key)])
        lost = read - variables(graph_walk.needed_nodes(self.graph_def, self.setup.nodes))
        if lost and self.meta_graph.object_graph_def.nodes:
            names = ", ".join(sorted(name.decode(errors="replace") for name in lost)[:3])
            raise ModelError(
                "convert",
                f"The signatures of {options.name} read variables that its checkpoint does not restore, such as "
                f"{names}, so the converted model would have no weights. This happens to a Keras 3 model saved with "
                "tf.saved_model.save. Save it with model.export(FOLDER), or give its .keras file.",
            )

    def _setup(self, original: Path) -> Setup:
        """Returns the nodes that restore variables and fill tables, after checking that their files exist."""
        assets = graphs.get_asset_tensors(str(self.folder), self.meta_graph)
        for asset in assets.values():
            _require_file(original / Path(os.fsdecode(asset)).relative_to(self.folder))
        nodes = _init_nodes(self.meta_graph)
        saver = self.meta_graph.saver_def
        restored = graph_walk.needed_nodes(self.meta_graph.graph_def, [saver.restore_op_name])
        if not any(node.op.startswith(("Var", "Mutable")) for node in restored):
            return Setup(nodes, assets)
        _require_file(original / "variables" / "variables.index")
        for shard in sorted(original.glob("variables/variables.data-*")):
            if shard.exists() and shard.stat().st_size:  # A shard may be empty.
                check_model_file(shard, "file of weights")
        checkpoint = os.fsencode(self.folder / "variables" / "variables")
        return Setup((saver.restore_op_name, *nodes), {saver.filename_tensor_name: checkpoint, **assets})


def _with_keras_names(signatures: dict[str, Signature], keras: Signature | None) -> dict[str, Signature]:
    """Returns the signatures with Keras's names added as aliases. The main names stay the converter's."""
    if keras is None:
        return signatures
    exported = signatures[DEFAULT_SIGNATURE]
    inputs, outputs = (
        {name: dataclasses.replace(own[name], aliases=spec.aliases + own[name].aliases) for name, spec in side.items()}
        for own, side in ((exported.inputs, keras.inputs), (exported.outputs, keras.outputs))
    )
    return {DEFAULT_SIGNATURE: Signature(DEFAULT_SIGNATURE, inputs, outputs)}


def _require_file(path: Path) -> None:
    if not path.exists():
        raise RequestError(
            f"The SavedModel lacks {path}. Give its whole folder; in a BUILD file, that is a "
            'filegroup with srcs = glob(["FOLDER/**"]).'
        )


def _parse(folder: Path, link: Path) -> Any:
    link.symlink_to(os.path.abspath(folder))  # TensorFlow accepts only UTF-8 paths.
    try:
        proto = graphs.parse_saved_model(str(link))
    except (OSError, UnicodeDecodeError):
        proto = None
    if not proto or not proto.meta_graphs:
        raise RequestError(f"The saved_model.pb in {folder} is not a SavedModel, or is truncated. Save it again.")
    return proto


def _select_meta_graph(proto: Any, tags: str | None) -> Any:
    if tags is None and len(proto.meta_graphs) == 1:
        return proto.meta_graphs[0]
    wanted = {"serve"} if tags is None else set(split_list(tags))
    for meta_graph in proto.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    known = " or ".join(repr(",".join(graph.meta_info_def.tags)) for graph in proto.meta_graphs)
    raise RequestError(
        f"The SavedModel has no graph with the tags {','.join(sorted(wanted))!r}. Set --saved_model_tag_set to {known}."
    )


def _selected_keys(meta_graph: Any, options: SourceOptions) -> list[str]:
    """Returns the keys of the signatures to convert: those that the user named, or by default all of them."""
    available = [key for key in meta_graph.signature_def if not key.startswith("__saved_model_")]
    if not available:
        raise RequestError(
            "The SavedModel has no signature. Save it with tf.saved_model.save(..., "
            "signatures=...), or with model.export(...) for a Keras model."
        )
    keys = selection.select_keys(available, options)
    if not options.signatures and options.enable_v1_converter and DEFAULT_SIGNATURE in keys:
        return [DEFAULT_SIGNATURE]
    # `model.export` writes one function under two keys, so convert it only once.
    if not options.signatures and keys == ["serve", DEFAULT_SIGNATURE]:
        first, second = (_wrapped_functions(meta_graph, key) for key in keys)
        if first and first == second:
            return [DEFAULT_SIGNATURE]
    return keys


def _wrapped_functions(meta_graph: Any, key: str) -> set[str]:
    """Returns the names of the functions that a signature calls, except for its own wrapper function."""
    outputs = [info.name for info in meta_graph.signature_def[key].outputs.values()]
    nodes = graph_walk.needed_nodes(meta_graph.graph_def, outputs)
    called = graph_walk.called_functions(meta_graph.graph_def, nodes)
    return {name for name in called if "signature_wrapper" not in name}


def _signature(key: str, definition: Any) -> Signature:
    def specs(infos: Any) -> dict[str, TensorSpec]:
        return {name: _spec(key, name, infos[name]) for name in sorted(infos)}

    return Signature(key, specs(definition.inputs), specs(definition.outputs))


def _spec(key: str, name: str, info: Any) -> TensorSpec:
    if not info.name:
        raise RequestError(
            f"{name} of the signature {key} is a sparse or ragged tensor, which TFLite does not support as an input "
            "or output. Export it as dense tensors, or list only the other signatures in `signatures`."
        )
    spec = TensorSpec(name, tf.as_dtype(info.dtype).base_dtype.name, _shape(info))
    # TensorFlow 1's converter writes no SignatureDefs, so its models use the tensor's name instead.
    tensor = info.name.removesuffix(":0")
    return spec if tensor == name else dataclasses.replace(spec, aliases=(tensor,))


def _shape(info: Any) -> tuple[int | None, ...] | None:
    return graph_walk.shape_tuple(tf.TensorShape(info.tensor_shape))


def _set_shape(info: Any, node: Any, spec: TensorSpec) -> None:
    shape = tf.TensorShape(spec.shape).as_proto()
    info.tensor_shape.CopyFrom(shape)
    if node.op.startswith("Placeholder"):
        node.attr["shape"].shape.CopyFrom(shape)
        if "_output_shapes" in node.attr:
            node.attr["_output_shapes"].list.shape[0].CopyFrom(shape)


def _init_nodes(meta_graph: Any) -> tuple[str, ...]:
    if INIT_SIGNATURE in meta_graph.signature_def:
        return (meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name,)
    for name in _INIT_COLLECTIONS:
        if name in meta_graph.collection_def:
            return tuple(meta_graph.collection_def[name].node_list.value)
    return ()
