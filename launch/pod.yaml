# An example of sandbox.pod: a part of a Pod, which is merged into that of each sandbox. Keep what you need.
#   hs-jax doctor --config.sandbox.kind=kubernetes --config.sandbox.pod=launch/pod.yaml
spec:
  nodeSelector: {kubernetes.io/os: linux} # Keep sandboxes off the nodes that hold accelerators or secrets.
  imagePullSecrets: [] # Such as {name: my-registry}.
  initContainers:
    - name: supervisor # It lends its Python, 3.8 or later, to the task's image.
      image: python:3.12-slim
  containers:
    - name: sandbox
      resources:
        # A pod reserves all the memory that it may use. If you request less, a full node can cost a policy its reward.
        requests: {cpu: 100m}
  volumes:
    # An agent CLI and sandbox.mounts are sent to each pod that lacks them. A shared volume receives them once.
    - name: cache
      emptyDir: {} # Or persistentVolumeClaim: {claimName: my-cache}, with ReadWriteMany.
