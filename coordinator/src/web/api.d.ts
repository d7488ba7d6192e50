// What the page reads of the API's answers.

type Stage =
  "failed" | "offline" | "unknown" | "unapproved" | "ahead" | "paused" | "differs" | "working" | "queued" | "converged";

interface NodeView {
  id: string;
  name: string;
  pool: string;
  online: boolean;
  healthy: boolean;
  converged: boolean;
  drained: boolean;
  lifecycle: string | null;
  state: Stage;
  commit: string | null;
  arch: string | null;
  address: string | null;
  transport: string | null;
  revision: number | null;
  reason: string | null;
  health_reason: string | null;
  warnings: string[];
  certificate_expires_at: string | null;
}

interface NodeDetail extends NodeView {
  zone: string | null;
  provider_id: string | null;
  region: string | null;
  conditions: { kind: string; status: boolean; reason: string; message: string; changed_at: string }[];
  machine: string | null;
  created_at: string;
  version: string | null;
  remote: string | null;
  coordinator: string | null;
  paused_until: string | null;
  facts: {
    os: string;
    kernel: string;
    cpus: number;
    memory_bytes: number;
    addresses: { interface: string; ip: string; prefix: number }[];
    confined: boolean;
  } | null;
  sample: {
    uptime_seconds: number;
    load: [number, number, number];
    memory_available_bytes: number;
    disks: { mount: string; total_bytes: number; available_bytes: number }[];
  } | null;
  resources: { key: string; state: string; message: string | null; diff: string | null; repairs: number }[];
  checks: { name: string; state: string; message: string | null }[];
  vrrp: { instance: string; addresses: string[]; state: string; problem: string | null }[];
  events: AuditEvent[];
}

interface LoadPoint {
  at: string;
  load: number;
  memory_used_percent: number | null;
}

interface AuditEvent {
  id: number;
  at: string;
  kind: string;
  author: string | null;
  node: string | null;
  vip: string | null;
  message: string;
}

interface WaveView {
  number: number;
  state: string;
  nodes: number;
  first_nodes: string[];
  began_at: string;
  ended_at: string | null;
}

interface RolloutView {
  revision: number;
  state: string;
  summary: string;
  author: string;
  agent_commit: string;
  created_at: string;
  ended_at: string | null;
  reason: string | null;
  unrecovered: string[];
  untried: boolean;
  recent_waves: WaveView[];
  nodes: number;
  in_flight: string[];
  returning: number;
  waiting_for: string | null;
}

interface StatusView {
  coordinator: { commit: string; version: string };
  fleet: string | null;
  frozen_by: string | null;
  rollout: RolloutView | null;
  problems: string[];
}

interface PoolView {
  name: string;
  provider: string | null;
  size: number | null;
}

interface BackendView {
  node: string;
  address: string;
  up: boolean | null;
  drained: boolean;
  message: string | null;
}

interface VipView {
  name: string;
  pool: string | null;
  addresses: string[];
  router_id: number | null;
  holder: string | null;
  peers: { node: string; online: boolean; state: string; drained: boolean; problem: string | null }[];
  services: { name: string; port: number; backends: BackendView[] }[];
  problem: string | null;
  transitions: AuditEvent[];
}

/** A `nodes` or `vips` message of the stream. */
interface Changes<T> {
  changed: T[];
  removed: string[];
  more: boolean;
}
