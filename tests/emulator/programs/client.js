// A user's session with Google's Node client. Its argument, if any, is the apiEndpoint.
const assert = require("node:assert/strict");
const crypto = require("node:crypto");
const fs = require("node:fs");
const { Storage, TransferManager } = require("@google-cloud/storage");

const endpoint = process.argv[2] || process.env.STORAGE_EMULATOR_HOST;
const { privateKey } = crypto.generateKeyPairSync("rsa", { modulusLength: 2048 });
const storage = new Storage({
  apiEndpoint: process.argv[2],
  projectId: "project",
  credentials: {
    client_email: "signer@example.test",
    private_key: privateKey.export({ type: "pkcs8", format: "pem" }),
  },
  retryOptions: { autoRetry: false },
});
const large = crypto.randomBytes(1_000_003);
const text = async (file) => (await file.download())[0].toString();

async function objects(bucket) {
  const file = bucket.file("dir/a b+c%é.txt");
  await file.save("small", { resumable: false, contentType: "text/plain" });
  const onlyIfNew = { preconditionOpts: { ifGenerationMatch: 0 } };
  await assert.rejects(file.save("again", { ...onlyIfNew, resumable: false }), { code: 412 });
  await assert.rejects(file.save("again", onlyIfNew), { status: 412 });
  await bucket.file("large").save(large, { chunkSize: 256 * 1024 });
  assert.deepEqual((await bucket.file("large").download())[0], large);
  assert.deepEqual((await bucket.file("large").download({ start: 5, end: 9 }))[0], large.subarray(5, 10));
  await bucket.file("empty").save("");
  await bucket.file("packed").save("plain", { gzip: true });
  assert.equal(await text(bucket.file("packed")), "plain");

  fs.writeFileSync("up", large);
  await bucket.upload("up");
  await new TransferManager(bucket).downloadFileInChunks("up", { destination: "down" });
  assert.deepEqual(fs.readFileSync("down"), large);

  await bucket.combine([file, file], "joined");
  await bucket.file("joined").copy("copy");
  await bucket.file("copy").move("moved");
  await bucket.file("moved").moveFileAtomic("renamed");
  await bucket.file("renamed").setMetadata({ metadata: { k: "v" } });
  assert.deepEqual((await bucket.file("renamed").getMetadata())[0].metadata, { k: "v" });
  assert.equal(await text(bucket.file("renamed")), "smallsmall");
  assert.deepEqual(await bucket.file("moved").exists(), [false]);
  const [files, , page] = await bucket.getFiles({ delimiter: "/", autoPaginate: false });
  assert.deepEqual([files.length, page.prefixes], [6, ["dir/"]]);
}

async function access(bucket) {
  const file = bucket.file("large");
  await file.makePublic();
  assert.equal((await file.acl.get({ entity: "allUsers" }))[0].role, "READER");
  await file.makePrivate();
  await assert.rejects(file.acl.get({ entity: "allUsers" }), { code: 404 });
  await bucket.makePublic();
  await bucket.acl.default.readers.addUser("a@example.test");
  await bucket.acl.update({ entity: "allUsers", role: "WRITER" });
  await bucket.acl.delete({ entity: "allUsers" });

  const [policy] = await bucket.iam.getPolicy({ requestedPolicyVersion: 3 });
  policy.bindings.push({ role: "roles/storage.objectViewer", members: ["allUsers"] });
  await bucket.iam.setPolicy(policy);
  assert.deepEqual((await bucket.iam.getPolicy())[0].bindings, policy.bindings);
  const [held] = await bucket.iam.testPermissions(["storage.objects.get"]);
  assert.deepEqual(held, { "storage.objects.get": true });

  assert.match((await storage.getServiceAccount())[0].emailAddress, /@/);
  const [notification] = await bucket.createNotification("projects/project/topics/uploads");
  assert.equal((await bucket.getNotifications())[0].length, 1);
  await notification.delete();
}

async function signatures(bucket) {
  const expires = Date.now() + 60_000;
  const file = bucket.file("signed");
  const [url] = await file.getSignedUrl({ version: "v4", action: "resumable", expires });
  assert.ok(url.startsWith(endpoint));
  const started = await fetch(url, { method: "POST", headers: { "x-goog-resumable": "start" } });
  await fetch(started.headers.get("Location"), { method: "PUT", body: "resumed" });
  assert.equal(await text(file), "resumed");

  const [policy] = await file.generateSignedPostPolicyV4({ expires, fields: { "x-goog-meta-k": "v" } });
  const form = new FormData();
  Object.entries(policy.fields).forEach(([name, value]) => form.append(name, value));
  form.append("file", new Blob(["posted"]));
  assert.equal((await fetch(`${endpoint}/${bucket.name}/`, { method: "POST", body: form })).status, 204);
  assert.equal(await text(file), "posted");
}

async function main() {
  const [bucket] = await storage.createBucket("from-node");
  assert.equal((await storage.getBuckets())[0].length, 2);
  for (const part of [objects, access, signatures]) await part(bucket);
  await bucket.deleteFiles();
  await bucket.delete();
  await storage.bucket("bucket").file("done").save("node");
}

main();
