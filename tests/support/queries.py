"""Parses a request as a pipeline's public model does."""

from omni_backend.config.graph import graph_of
from omni_backend.config.params import PARAMS_OF_KIND
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.request_parser import RequestParser


def parser_of(pipeline, decoupled=False):
    return RequestParser(pipeline, graph_of(pipeline), decoupled)


def parser_for(params_class, decoupled=False, overrides=()):
    kind = next(kind for kind, own in PARAMS_OF_KIND.items() if own is params_class)
    return parser_of(load_pipeline(kind, None, overrides), decoupled)
