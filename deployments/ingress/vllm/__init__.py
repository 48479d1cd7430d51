"""vLLM's routes for RL, as TRL's asynchronous trainer, verifiers and prime-rl use them."""

from fastapi import APIRouter

from deployments.ingress.gateway import Gateway
from deployments.ingress.vllm import control, lora, tokens


def routes(gateway: Gateway) -> APIRouter:
    api = APIRouter(tags=["vllm"])
    for part in (tokens, lora, control):
        api.include_router(part.routes(gateway))
    return api
