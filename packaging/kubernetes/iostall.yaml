# Installs iostall on every Linux node. Put your registry in the DaemonSet's image, and then:
#     kubectl apply -f iostall.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: iostall
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: iostall
  namespace: iostall
data:
  # Apply a change with `kubectl -n iostall rollout restart daemonset`.
  iostall.toml: |
    # Any pod can read the metrics, so they are totals. With job-metrics = true they name pods and namespaces.
    listen = "0.0.0.0:9745"
    health-listen = "127.0.0.1:9747"

    # Nothing is killed while this ConfigMap has an entry named brake.
    brake-file = "/etc/iostall/brake"

    [cluster]
    key-file = "/run/iostall/cluster.key"
    listen = "0.0.0.0:9746"

    [kubernetes]
    key-secret = "iostall"

    # Watch the batch pods of whole namespaces. They are only reported until the rule has a policy that kills.
    #[[kubernetes.rule]]
    #namespace = ["train-*"]
    #policy = { timeout = "2h", on-stall = "kill", on-repeat = "kill" }
---
# The first daemon to start puts a random key here, with which the nodes sign their messages.
apiVersion: v1
kind: Secret
metadata:
  name: iostall
  namespace: iostall
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: iostall
  namespace: iostall
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: iostall
  namespace: iostall
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [iostall], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: iostall
  namespace: iostall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: iostall}
subjects:
  - {kind: ServiceAccount, name: iostall, namespace: iostall}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: iostall
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # A gang's owner says how many pods it is to have.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, mpijobs], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [get]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io], resources: [podgroups], verbs: [get]}
  - {apiGroups: [iostall.internal], resources: [stallreports], verbs: [create, patch, list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: iostall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: iostall}
subjects:
  - {kind: ServiceAccount, name: iostall, namespace: iostall}
---
# A verdict with its stacks, in the namespace of its pod.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stallreports.iostall.internal
spec:
  group: iostall.internal
  scope: Namespaced
  names: {kind: StallReport, plural: stallreports}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            pod: {type: string, description: The pod that led the gang.}
            owner: {type: string, description: The kind and the name of that pod's controller.}
            reason: {type: string, description: The reason for the verdict.}
            outcome: {type: string, description: "killed, reported or withdrawn."}
            text: {type: string, description: "The verdict, the chain of waits and the stacks."}
      additionalPrinterColumns:
        - {name: Owner, type: string, jsonPath: .owner}
        - {name: Reason, type: string, jsonPath: .reason}
        - {name: Outcome, type: string, jsonPath: .outcome}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
---
# The role `view` can read pods' logs, so it gets these too. So do `edit` and `admin`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: iostall-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [iostall.internal], resources: [stallreports], verbs: [get, list, watch]}
---
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      name: iostall
      namespace: iostall
    spec: &daemon-set
      selector:
        matchLabels: {app.kubernetes.io/name: iostall}
      updateStrategy:
        rollingUpdate: {maxUnavailable: 10%}
      template:
        metadata:
          labels: {app.kubernetes.io/name: iostall}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9745"}
        spec: &pod
          serviceAccountName: iostall
          priorityClassName: system-node-critical
          nodeSelector: {kubernetes.io/os: linux}
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions: [{key: nvidia.com/gpu.deploy.container-toolkit, operator: NotIn, values: ["true"]}]
          tolerations:
            - operator: Exists
          # It reads the jobs' processes, and the other nodes reach it at the node's address.
          hostPID: true
          hostNetwork: true
          containers:
            - name: iostall
              image: localhost/iostall:0.2.0
              args: [daemon]
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              ports:
                - {name: metrics, containerPort: 9745}
                - {name: nodes, containerPort: 9746}
                - {name: health, containerPort: 9747}
              startupProbe:
                httpGet: {path: /healthz, host: 127.0.0.1, port: health}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe:
                httpGet: {path: /healthz, host: 127.0.0.1, port: health}
                periodSeconds: 20
                timeoutSeconds: 20
              resources:
                # It uses far less, but needs this weight to get its turn among ranks that spin.
                requests: {cpu: 100m, memory: 64Mi}
                limits: {memory: 2Gi}
              securityContext:
                readOnlyRootFilesystem: true
                # The default profiles forbid eBPF or io_uring, which it tests its probes with, and writing to cgroups.
                seccompProfile: {type: Unconfined}
                appArmorProfile: {type: Unconfined}
                seLinuxOptions: {type: spc_t}
                capabilities:
                  drop: [ALL]
                  add:
                    - SYS_ADMIN     # eBPF, kernel stacks, and entering the node's cgroup namespace
                    - SYS_PTRACE    # the jobs' files in /proc, with the next two
                    - SYSLOG
                    - DAC_OVERRIDE
                    - KILL
                    - SETUID        # the inspector runs as the job's user, with the next
                    - SETGID
                    - SYS_NICE      # the inspector gets a turn among ranks that spin
              volumeMounts:
                - {name: config, mountPath: /etc/iostall, readOnly: true}
                - {name: cgroups, mountPath: /sys/fs/cgroup}
                # Nothing is killed while one of the node's network mounts is down, so it has to see them.
                - {name: node, mountPath: /node, readOnly: true, mountPropagation: HostToContainer}
                - {name: state, mountPath: /var/lib/iostall}
                - {name: run, mountPath: /run/iostall}
                - {name: scratch, mountPath: /var/tmp}
          volumes:
            - {name: config, configMap: {name: iostall}}
            - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
            - {name: node, hostPath: {path: /, type: Directory}}
            - {name: state, hostPath: {path: /var/lib/iostall, type: DirectoryOrCreate}}
            - {name: run, emptyDir: {medium: Memory}}
            - {name: scratch, emptyDir: {}}
  # The same for the nodes of NVIDIA's GPU Operator. Only this runtime class gives NVML to a pod that takes no GPU.
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      name: iostall-nvidia
      namespace: iostall
    spec:
      <<: *daemon-set
      selector:
        matchLabels: &labels {app.kubernetes.io/name: iostall, app.kubernetes.io/component: nvidia}
      template:
        metadata:
          labels: *labels
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: "9745"
            nvidia.cdi.k8s.io/container.iostall: management.nvidia.com/gpu=all
        spec:
          <<: *pod
          # The operator's NRI plugin has no such class, and goes by the annotation. For that, remove this line, and add
          # this namespace to the toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
          runtimeClassName: nvidia
          nodeSelector: {nvidia.com/gpu.deploy.container-toolkit: "true"}
          affinity: {}
