"""A NeMo Gym verifier that does what its row's `do` says: count on Ray, ask the policy to judge, or die."""

import os

import ray
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer


class Request(BaseVerifyRequest):
    do: str


class Server(SimpleResourcesServer):
    async def verify(self, body: Request) -> BaseVerifyResponse:
        reward = -1
        if body.do == "count":
            reward = await ray.remote(lambda text: len(text)).remote(body.response.output_text)
        elif body.do == "judge":
            await self.server_client.post("policy_model", "/v1/responses", json={"input": "Was that good?"})
        elif body.do == "die":
            os._exit(3)
        return BaseVerifyResponse(**body.model_dump(), reward=reward)


if __name__ == "__main__":
    Server.run_webserver()
