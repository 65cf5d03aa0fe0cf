# A template for a TPU slice on GKE. NOT RUN on any cluster. It needs the JobSet controller and a v5p 2x2x4 node pool
# (a v5p-32: 4 hosts). Fill in IMAGE, BUCKET and TASKS, then: kubectl apply -f launch/gke.yaml
#
# Build IMAGE from the checkout, with your tasks in it:
#   FROM python:3.12-bookworm
#   COPY . /hs-jax
#   WORKDIR /hs-jax
#   RUN launch/setup.sh tpu
#   ENV PATH=/hs-jax/.venv/bin:$PATH
# Before you apply this file, check the config and tasks in that image, with the `args` below. It needs no TPU:
#   docker run --rm IMAGE python -m hs_jax.cli.check train ARGS...
#
# For SGLang, run servers on another node pool (docs/scaling.md#sglang), and mount one folder in their pods and in these, with
# the Cloud Storage FUSE CSI driver, say. Replace sglang.chips=0 with --config.sglang.servers=URL,URL and
# --config.sglang.exports=FOLDER, and give both sides the key `token` of the secret `hs-jax`.
#
# Sandboxes: bubblewrap starts inside the container of pod 0. A default container may neither make user namespaces nor
# mount /proc, hence `privileged`, which needs a Standard cluster. Episodes still run as `nobody`, without capabilities
# or network. Check with: kubectl exec POD -- hs-jax doctor
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: hs-jax
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 20 # In all, pre-emptions included. Each restart replaces every pod, and the run resumes.
    rules:
      - name: userError
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: worker
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4 # The number of hosts, here, in the next line and in HS_JAX_PROCESSES.
          parallelism: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: hs-jax, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120
              serviceAccountName: hs-jax # Give it access to the bucket, through Workload Identity.
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5p-slice
                cloud.google.com/gke-tpu-topology: 2x2x4
              containers:
                - name: hs-jax
                  image: IMAGE
                  command: [hs-jax, train]
                  args:
                    - --config=qwen3_4b_grpo
                    - --config.sglang.chips=0 # The embedded engine.
                    - --config.tasks.train=TASKS
                    - --workdir=gs://BUCKET/run
                  env: # GKE sets libtpu's own variables. Set none of them here or in the image.
                    - name: JAX_PLATFORMS
                      value: tpu,cpu # So that a pod without its chips stops, and does not train on the CPU.
                    - name: HS_JAX_COORDINATOR
                      value: hs-jax-worker-0-0.hs-jax:8476 # JOBSET-JOB-REPLICA-POD.JOBSET
                    - name: HS_JAX_PROCESSES
                      value: "4"
                    - name: HS_JAX_PROCESS_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef: {name: huggingface, key: token, optional: true}
                    - name: HS_JAX_TOKEN
                      valueFrom:
                        secretKeyRef: {name: hs-jax, key: token, optional: true}
                    - name: PYTHONUNBUFFERED
                      value: "1"
                  securityContext:
                    privileged: true
                  resources:
                    limits:
                      google.com/tpu: 4
