"""Calls omni-backend's models in Triton, over gRPC or HTTP."""

from omni_client._async import AsyncClient
from omni_client._conversation import Conversation
from omni_client._sync import Client
from omni_client._types import OmniError, Progress, Result
from omni_client._verbatim import VerbatimConversation

__all__ = ["AsyncClient", "Client", "Conversation", "OmniError", "Progress", "Result", "VerbatimConversation"]
