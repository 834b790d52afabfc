apiVersion: v2
name: baton
description: A disaggregated LLM serving cluster, with routers and pools of prefill and decode workers
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
