"""Plays the kubelet and the cluster's DNS for rendered manifests: a pod is a process with an address of its own."""

import base64
import itertools
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cluster_rig import BATON, Rig, call, run


@dataclass
class Pod:
    name: str
    ip: str
    labels: dict[str, str]
    container: Any
    env: dict[str, str]
    # The service under which it has a name of its own.
    subdomain: str | None
    is_ready: bool = False

    def url(self) -> str:
        scheme = self.container["livenessProbe"]["httpGet"]["scheme"].lower()
        return f"{scheme}://{self.ip}:{self.container['ports'][0]['containerPort']}"

    def passes(self, kind: str) -> bool:
        probe = self.container[kind]
        if "exec" in probe:
            return subprocess.run(probe["exec"]["command"], env=self.env, check=False).returncode == 0
        assert probe["httpGet"]["port"] == self.container["ports"][0]["name"]
        return call(self.url() + probe["httpGet"]["path"])[0] == 200


def expand(text: str, env: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)


class Node:
    """It takes over /etc/resolv.conf and /run, so it needs a mount namespace."""

    def __init__(self, rig: Rig) -> None:
        self.rig, self.hosts, self.numbers = rig, rig.scratch / "records", itertools.count(1)
        self.objects: dict[tuple[str, str], Any] = {}
        self.pods: list[Pod] = []
        resolver = rig.scratch / "resolv.conf"
        resolver.write_text("nameserver 127.0.0.1\n")
        # It may be a link into /run.
        real = Path("/etc/resolv.conf").resolve()
        run("mount", "--types", "tmpfs", "none", "/run")
        if real.is_relative_to("/run"):
            real.parent.mkdir(parents=True, exist_ok=True)
            real.touch()
        run("mount", "--bind", resolver, real)
        self.hosts.touch()
        flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/cluster.local/"]
        self.dns = rig.start(
            "dns", "dnsmasq", *flags, "--bind-interfaces", "--listen-address=127.0.0.1", f"--addn-hosts={self.hosts}"
        )
        # SIGHUP might end dnsmasq before it has read its hosts file.
        rig.until("the DNS server is up", lambda: str(self.hosts) in (rig.scratch / "dns.log").read_text())

    def add(self, objects: list[Any]) -> None:
        self.objects |= {(it["kind"], it["metadata"]["name"]): it for it in objects}

    def secret(self, name: str, key: str) -> str:
        return base64.b64decode(self.objects["Secret", name]["data"][key]).decode()

    def start(self, kind: str, workload: str, index: int = 0) -> Pod:
        spec = self.objects[kind, workload]["spec"]
        template, ip = spec["template"], f"192.0.2.{next(self.numbers)}"
        (container,) = template["spec"]["containers"]
        fields = {"status.podIP": ip}
        if kind == "StatefulSet":
            fields["metadata.labels['apps.kubernetes.io/pod-index']"] = str(index)
        env = {"PATH": os.environ["PATH"]}
        for variable in container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    env[variable["name"]] = fields[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    env[variable["name"]] = self.secret(name, key)
                case _:
                    env[variable["name"]] = expand(variable["value"], env)
        self.mount_secrets(template["spec"].get("volumes", []), container.get("volumeMounts", []))
        run("ip", "address", "add", f"{ip}/32", "dev", "lo")
        pod = Pod(f"{workload}-{index}", ip, template["metadata"]["labels"], container, env, spec.get("serviceName"))
        self.rig.start(pod.name, BATON, *(expand(word, env) for word in container["args"]), env=env)
        self.pods.append(pod)
        self.publish()
        return pod

    def mount_secrets(self, volumes: list[Any], mounts: list[Any]) -> None:
        secrets = {volume["name"]: volume["secret"] for volume in volumes if "secret" in volume}
        for mount in (mount for mount in mounts if mount["name"] in secrets):
            secret, folder = secrets[mount["name"]], Path(mount["mountPath"])
            assert folder.is_relative_to("/run"), f"{folder} is not this rig's to write"
            if not folder.exists():
                folder.mkdir(parents=True)
                every = [{"key": key, "path": key} for key in self.objects["Secret", secret["secretName"]]["data"]]
                for item in secret.get("items", every):
                    (folder / item["path"]).write_text(self.secret(secret["secretName"], item["key"]))

    def await_ready(self, pod: Pod) -> None:
        for kind in (it for it in ("startupProbe", "readinessProbe", "livenessProbe") if it in pod.container):
            self.rig.until(f"{pod.name} passes its {kind}", partial(pod.passes, kind))
        pod.is_ready = True
        self.publish()

    def delete(self, pod: Pod) -> None:
        """The signal comes at once, and routers see the record go a little later."""
        process = self.rig.terminate(pod.name)
        self.pods.remove(pod)
        self.publish()
        self.rig.until(f"{pod.name} has ended", lambda: process.poll() is not None)
        assert process.returncode == 0, f"{pod.name} ended with {process.returncode}"

    def publish(self) -> None:
        records = []
        for (kind, name), service in self.objects.items():
            spec = service.get("spec", {})
            if kind != "Service" or spec.get("clusterIP") != "None":
                continue
            domain = f"{name}.{service['metadata']['namespace']}.svc.cluster.local"
            for pod in self.pods:
                if spec["selector"].items() <= pod.labels.items() and (
                    pod.is_ready or spec.get("publishNotReadyAddresses")
                ):
                    records.append(f"{pod.ip} {domain}\n")
                    if pod.subdomain == name:
                        records.append(f"{pod.ip} {pod.name}.{domain}\n")
        fresh = self.hosts.with_suffix(".new")
        fresh.write_text("".join(records))
        fresh.replace(self.hosts)
        self.dns.send_signal(signal.SIGHUP)
