"""Sessions and interpreters that offload, and each runtime's own record of what ran where."""

import onnx
import onnxruntime
from ai_edge_litert import interpreter as litert

import bevel.litert
import bevel.onnxruntime

PROVIDER = "BevelExecutionProvider"


def session_of(model, folder=None, threads=2, level=None, weights=None, **options):
    """`weights` are OrtValues, to replace the model's own."""
    bevel.onnxruntime.register()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, value in (weights or {}).items():
        settings.add_initializer(name, value)
    if level is not None:
        settings.graph_optimization_level = level
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    given = options | ({"artifacts_folder": str(folder)} if folder else {})
    return onnxruntime.InferenceSession(
        source, settings, [(PROVIDER, given), "CPUExecutionProvider"]
    )


def outputs_of(session, feed):
    return dict(
        zip([one.name for one in session.get_outputs()], session.run(None, feed), strict=True)
    )


def assignment(session):
    """The names in each of Bevel's subgraphs, and those of all other nodes."""
    groups = [
        (one.ep_name, {node.name for node in one.get_nodes()})
        for one in session.get_provider_graph_assignment_info()
    ]
    others = [names for provider, names in groups if provider != PROVIDER]
    return [names for provider, names in groups if provider == PROVIDER], set().union(*others)


def interpreter_of(contents, delegate, threads=2):
    """What Bevel leaves runs on the reference kernels, so all of it can be exact."""
    interpreter = litert.Interpreter(
        model_content=contents,
        experimental_delegates=[delegate],
        num_threads=threads,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    return interpreter


def delegated(interpreter):
    """The tensors that each of LiteRT's delegate nodes gives."""
    nodes = interpreter._get_ops_details()
    return [list(one["outputs"]) for one in nodes if one["op_name"] in ("DELEGATE", "Bevel")]
