# A namespace for sandboxes, and all the rights that a trainer needs to run them there.
#   kubectl apply -f launch/kubernetes.yaml
#   hs-jax doctor --config.sandbox.kind=kubernetes --config.sandbox.namespace=hs-jax
# A trainer outside the cluster uses the current context of its kubeconfig. One inside uses its pod's service account.
# Add that user or account to the subjects below, unless it is hs-jax.
apiVersion: v1
kind: Namespace
metadata:
  name: hs-jax
  labels:
    pod-security.kubernetes.io/enforce: baseline # Sandboxes run as root, but need no privilege.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: hs-jax, namespace: hs-jax}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hs-jax, namespace: hs-jax}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, watch, delete]
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [create, get]
  # Each trainer keeps one empty Job alive, which owns its pods. When the Job expires, the cluster deletes them.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hs-jax, namespace: hs-jax}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hs-jax}
subjects:
  - {kind: ServiceAccount, name: hs-jax, namespace: hs-jax}
