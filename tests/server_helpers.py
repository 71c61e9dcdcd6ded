import contextlib
import http.client
import json
import threading

import openai
from helpers import wait_until

from gptjax.server.running import Server, listen


class Served:
    def __init__(self, server, port, key):
        self.server, self.engine, self.port = server, server.engine, port
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "x", max_retries=0)

    def complete(self, prompt="The cat", **settings):
        return self.client.completions.create(model="small", prompt=prompt, **settings)

    def chat(self, messages, **settings):
        return self.client.chat.completions.create(model="small", messages=messages, **settings)

    def send(self, path, body=None, **headers):
        """A request that the openai client would not make. Closing the result hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def wait_for(self, running=0, waiting=0):
        wait_until(lambda: self.ask("/health")[1] == {"running": running, "waiting": waiting}, 30)


@contextlib.contextmanager
def serving(lm, key=None, **settings):
    with listen("127.0.0.1", 0, key) as listener:
        server = Server(lm, "/somewhere/small", key, **settings)
        served = Served(server, listener.getsockname()[1], key)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            yield served
        finally:
            server.should_exit = True
            thread.join()
